"""The alert rules and the dashboard, against promtool and real scrapes."""

import json
import re

import pytest
import yaml
from deploy.cluster import output

from harness.company import Ca
from harness.kubernetes import tool
from harness.operator import request
from harness.processes import ROOT, TENANTRY, free_port, wait_until
from harness.trust import Region

PROMETHEUS = ROOT / "deploy/prometheus"
RULES = [rule for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())


def dashboard_queries():
    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    variables = [it["query"] for it in DASHBOARD["templating"]["list"] if it["type"] == "query"]
    queries += [re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", it) for it in variables]
    return [re.sub(r"\$job|\$tenant", ".+", it).replace("$__rate_interval", "5m") for it in queries]


class Scraped(Region):
    def launch(self):
        self.metrics = f"127.0.0.1:{free_port()}"
        return self.spawn(
            [TENANTRY, "region", "serve", "--dir", self.dir, "--metrics", self.metrics], "is listening on"
        )

    def scrape(self):
        return samples(request(f"http://{self.metrics}/metrics")[1])


def samples(page):
    return {name: float(value) for name, value in (it.split() for it in page.splitlines() if not it.startswith("#"))}


@pytest.fixture
def east(world):
    return world.own(Scraped(world.dir / "east", "east")).start()


def test_each_alert_fires_when_it_should():
    files = list((ROOT / "tests/deploy/alerts").iterdir())
    output([tool("promtool"), "test", "rules", *files])
    tests = [test for file in files for test in yaml.safe_load(file.read_text())["tests"]]
    fired = {case["alertname"] for test in tests for case in test.get("alert_rule_test", []) if case.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in RULES}


def test_the_rules_use_exported_series_and_every_query_of_the_dashboard_finds_some(world, east, tmp_path):
    world.global_("g1").admit(east, "acme")
    east.apply({"acme": '[limits]\nconnections = 9\nsubscriptions = 9\ndestinations = 9\nbytes = "1 MiB"\nrate = 99'})
    broker = world.standalone(east)
    broker.uplink_to(free_port(), outbound=["/queue/T.acme.up"])
    world.stomp(broker.start(), east.enroll("acme")).send("/queue/T.acme.orders", "12 crates")
    pages = {"region": east.scrape(), "broker": samples(broker.get("/metrics")[1])}

    series = [{"series": 'up{job="tenantry"}', "values": "1x5"}]
    for instance, page in pages.items():
        for sample, value in page.items():
            name, _, labels = sample.rstrip("}").partition("{")
            series.append(
                {"series": f'{name}{{job="tenantry",instance="{instance}",{labels}}}', "values": f"{value}x5"}
            )
    selectors = {it for rule in RULES for it in re.findall(r"\b(?:tenantry_\w+|up)(?:\{.*?\})?", rule["expr"])}
    cases = [
        {"expr": f"absent({it})", "eval_time": "5m", "exp_samples": []} for it in [*selectors, *dashboard_queries()]
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": cases}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    output([tool("promtool"), "test", "rules", tmp_path / "test.yml"])


def test_a_region_counts_the_brokers_that_lag(world, east):
    def states():
        counted = {re.fullmatch(r'tenantry_brokers\{state="(\w+)"\}', name): it for name, it in east.scrape().items()}
        return {found[1]: count for found, count in counted.items() if found and count}

    assert states() == {}
    broker = world.standalone(east)
    assert states() == {"too_old": 1}
    broker.start()
    wait_until(lambda: states() == {"current": 1})
    broker.stop()
    east.apply({"acme": ""}, wait=False)
    assert states() == {"lagging": 1}
    broker.start()
    wait_until(lambda: states() == {"current": 1})


def test_a_region_says_whether_a_company_has_certified_its_ca(world, east):
    assert east.scrape()["tenantry_ca_under_company_root"] == 0
    root, csr, chain = Ca(world.dir / "root"), world.dir / "csr", world.dir / "chain.pem"
    csr.write_text(east.run("csr"))
    chain.write_text(root.sign(csr).read_text() + root.pem.read_text())
    east.run("adopt", chain)
    assert east.scrape()["tenantry_ca_under_company_root"] == 1
