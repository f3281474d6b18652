"""The Helm chart."""

import subprocess

import pytest
import yaml
from deploy.boot import DIR, pass_a_message, start_region
from deploy.cluster import CHART, Cluster, on_plain_directories

from harness.kubernetes import tool
from harness.processes import tenantry

pytestmark = pytest.mark.xdist_group("chart")


@pytest.fixture(scope="module")
def cluster(module_world):
    return Cluster(module_world)


def test_a_message_passes_between_workloads_that_enrol_by_their_service_accounts(cluster):
    pass_a_message(cluster, on_plain_directories)


def test_a_region_starts_with_a_passphrase(cluster):
    *_, [pod], _ = start_region(cluster, "locked", on_plain_directories, replicas=1, passphrase="a long passphrase")
    assert "passphrase" in pod.run("region", "status", *DIR, "--check", "--json")


@pytest.mark.parametrize(
    "values, complaint",
    [
        ("image.repository=", "set image.repository"),
        ("broker.replicas=2", "replicas"),
        ("workloads.web.container.image=web", "token"),
        ("workloads.web.container.image=web,workloads.web.token=t,broker.enabled=false", "set workloads.web.broker"),
    ],
)
def test_values_that_cannot_work_are_refused(values, complaint):
    command = [tool("helm"), "template", CHART, "--set=image.repository=tenantry", f"--set={values}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and complaint in done.stderr, done.stderr


def test_the_chart_asks_for_the_image_of_this_version():
    assert f"tenantry {yaml.safe_load((CHART / 'Chart.yaml').read_text())['appVersion']}" == tenantry("--version")
