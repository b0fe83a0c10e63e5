"""Updates the policy from scored samples."""
