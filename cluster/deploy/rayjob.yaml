# A run on the cluster of raycluster.yaml, with the image's own code. Creating the job again resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: gemmsmith-train}
spec:
  clusterSelector: {ray.io/cluster: gemmsmith}
  entrypoint: python -m cluster train kuberay run.name=first
