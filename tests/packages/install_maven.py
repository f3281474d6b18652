"""Installs the last commit with Maven, and builds another project on it. `make test-packages` runs this."""

import shutil

import pytest

from harness.processes import ROOT
from harness.signing import run

POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>org.example</groupId><artifactId>shop</artifactId><version>1</version>
  <properties>
    <maven.compiler.source>17</maven.compiler.source><maven.compiler.target>17</maven.compiler.target>
  </properties>
  <dependencies>
    <dependency>
      <groupId>io.tenantry</groupId><artifactId>tenantry-activemq</artifactId><version>0.1.0</version>
    </dependency>
    <dependency>
      <groupId>org.apache.activemq</groupId><artifactId>activemq-client</artifactId><version>6.2.7</version>
    </dependency>
  </dependencies>
</project>
"""


@pytest.mark.timeout(3600)
def test_another_project_depends_on_the_installed_jar(world, tmp_path):
    clone, shop = tmp_path / "clone", tmp_path / "shop"
    run("git", "clone", "--quiet", ROOT, clone)
    (ROOT / "target" / "packages").mkdir(exist_ok=True)
    (clone / "target").symlink_to(ROOT / "target" / "packages")
    run("mvn", "--batch-mode", "--quiet", "-f", "java-plugin", "install", cwd=clone, timeout=None)
    (clone / "target").unlink()

    (shop / "src" / "main" / "java").mkdir(parents=True)
    shutil.move(clone / "java-plugin" / "examples" / "SignedMessage.java", shop / "src" / "main" / "java")
    shutil.rmtree(clone)
    (shop / "pom.xml").write_text(POM)
    copy = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
    run("mvn", "--batch-mode", "--quiet", "compile", copy, cwd=shop, timeout=None)

    region = world.region()
    broker, identity = world.activemq(region).start(), region.enroll("acme", "a1")
    output = run(
        "java", "-cp", "target/classes:target/dependency/*", "SignedMessage", identity.dir, broker.url(), cwd=shop
    )
    assert output == "12 crates, signed by acme|east|a1\n"
