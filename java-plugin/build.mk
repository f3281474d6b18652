MVN := mvn --batch-mode --quiet
MVN_DEPENDENCY := $(MVN) org.apache.maven.plugins:maven-dependency-plugin:3.8.1
JAR := java-plugin/target/tenantry-activemq.jar
JAVA_SOURCES = $(shell find java-plugin/src java-plugin/examples tests demo bench -name '*.java')
JAVA_FORMAT := build/google-java-format-1.28.0-all-deps.jar
FELIX := build/org.apache.felix.framework-7.0.5.jar
JAVAC := javac -Xlint:all,-path -Werror -proc:none -cp '$(JAR):build/activemq-6.2.7/*:$(FELIX)'

.PHONY: jar java-tools format-java bench-java soak

build:: jar

jar: rust
	$(MVN) -f java-plugin package -DskipTests -Dnative.dir=$(TENANTRY_OUT)

# ActiveMQ 6.2.7 takes its XML loader and its MQTT and AMQP adapters from 6.2.10.
build/activemq-%/ready: java-plugin/runtime/pom.xml
	rm -rf $(@D)
	$(MVN_DEPENDENCY):copy-dependencies -f $< -DoutputDirectory=$(abspath $(@D)) \
		-Dbroker.version=$* -Dadapters.version=$(subst 6.2.7,6.2.10,$*)
	touch $@

# The programs of the demo, the tests, the examples and the benchmarks.
java-tools: jar build/activemq-6.2.7/ready $(FELIX)
	$(JAVAC) -d build/java $(filter-out java-plugin/src/% tests/joram/% tests/applications/%,$(JAVA_SOURCES))

$(FELIX):
	$(MVN_DEPENDENCY):copy -DoutputDirectory=build -Dartifact=org.apache.felix:org.apache.felix.framework:7.0.5

$(JAVA_FORMAT):
	$(MVN_DEPENDENCY):copy -DoutputDirectory=build \
		-Dartifact=com.google.googlejavaformat:google-java-format:1.28.0:jar:all-deps

format-java: $(JAVA_FORMAT)
	java -jar $(JAVA_FORMAT) --replace $(JAVA_SOURCES)

lint:: $(JAVA_FORMAT)
	java -jar $(JAVA_FORMAT) --dry-run --set-exit-if-changed $(JAVA_SOURCES)

check:: java-tools build/activemq-6.3.3/ready
	$(MVN) -f java-plugin surefire:test

package::
	cp $(JAR) dist/

bench:: bench-java

bench-java: $(VENV)/ready
	cargo build --locked --release --workspace --bins --examples
	$(MAKE) PROFILE=release java-tools
	target/release/examples/policy_speed
	TENANTRY_OUT=$(abspath target/release) PYTHONPATH=tests $(PYTHON) bench/plugin.py plugin plain

soak: java-tools build
	PYTHONPATH=tests $(PYTHON) bench/soak.py
