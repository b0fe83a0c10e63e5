"""The manifests, against Kubernetes' schemas and against our own code. KubeRay's schemas are in no Python package."""

import json
import re
import shlex
import tomllib

import kubernetes_validate
import pytest
import yaml

from cluster.train.preflight import read_config
from cluster.train.roles import RoleResources
from cluster.tuning.exporting import write_wheel
from hgemm.card import H100
from hgemm.table import Table
from tests.cluster.harness import ROOT

DEPLOY = ROOT / "cluster" / "deploy"
OBJECTS = [
    found for file in DEPLOY.glob("*.yaml") for found in yaml.safe_load_all(file.read_text()) if "metadata" in found
]
(CLUSTER,) = (found["spec"] for found in OBJECTS if found["kind"] == "RayCluster")
(JOB,) = (found["spec"] for found in OBJECTS if found["kind"] == "RayJob")
PODS = [
    {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": group.get("groupName", "head")}, **group["template"]}
    for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"])
]


@pytest.mark.parametrize(
    "manifest",
    [found for found in (*OBJECTS, *PODS) if found["apiVersion"] != "ray.io/v1"],
    ids=lambda manifest: f"{manifest['kind']}-{manifest['metadata']['name']}",
)
def test_it_fits_its_schema_and_a_misspelt_field_would_not(manifest):
    kubernetes_validate.validate(manifest, "1.35", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**manifest, "spec": {**manifest["spec"], "misspelt": 1}}, "1.35", strict=True)


def test_every_ray_pod_mounts_the_shared_volumes():
    shared = {found["metadata"]["name"] for found in OBJECTS if "ReadWriteMany" in found["spec"].get("accessModes", ())}
    for pod in PODS:
        claims = [volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"]]
        assert {claim["claimName"] for claim in claims if claim} == shared
        (container,) = pod["spec"]["containers"]
        assert {mount["mountPath"] for mount in container["volumeMounts"]} == {"/runs", "/models", "/dev/shm"}


def test_each_role_of_the_job_fits_its_own_group_and_no_other():
    source, *overrides = shlex.split(JOB["entrypoint"].removeprefix("python -m cluster train"))
    needs = RoleResources.of(read_config(source, overrides), embedded=False)
    offers = {}
    for group in CLUSTER["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        marks = json.loads(json.loads(group["rayStartParams"]["resources"]))
        offers[group["groupName"]] = {"CPU": int(limits["cpu"]), "GPU": int(limits.get("nvidia.com/gpu", 0)), **marks}
    for role in ("learner", "rollout", "reward", "compile"):
        bundle = getattr(needs, role).bundle
        assert [name for name, offer in offers.items() if all(offer.get(r, 0) >= bundle[r] for r in bundle)] == [role]
    assert (needs.reward.gpus, needs.compile.gpus) == (1, 0)
    assert f"ray=={CLUSTER['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_image_and_the_exported_wheel_carry_the_projects_version(tmp_path):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    for file in (DEPLOY / "Dockerfile", DEPLOY / "kustomization.yaml", ROOT / "docs" / "cluster.md"):
        assert set(re.findall(r"(?:/gemmsmith:|newTag: )(\S+)", file.read_text())) == {version}, file
    (wheel,) = write_wheel(Table(H100), tmp_path)
    assert wheel.name.startswith(f"hgemm-{version}+")
