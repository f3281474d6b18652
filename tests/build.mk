SEEDS ?= 0-9999
PROTOCOLS ?= stomp websocket openwire mqtt

.PHONY: differential joram test-applications test-browser test-mesh

# `make test` plays a few hundred of these cases.
differential: build java-tools
	SEEDS=$(SEEDS) PROTOCOLS='$(PROTOCOLS)' $(PYTHON) -m pytest -n 3 tests/differential

# `make test` plays one short seed.
test-mesh: SEEDS = 1-3
test-mesh: build java-tools
	SEEDS=$(SEEDS) $(PYTHON) -m pytest -rP tests/mesh/long_runs.py

build/joram/ready: tests/joram/pom.xml tests/joram/Joram.java
	rm -rf $(@D)
	$(MVN_DEPENDENCY):copy-dependencies -f $< -DoutputDirectory=$(abspath $(@D))
	javac -Xlint:all,-path -Werror -proc:none -cp '$(@D)/*' -d $(@D) tests/joram/Joram.java
	touch $@

# The JORAM JMS tests. With URL, against that broker; JAVA_FLAGS can then name a key store.
joram: build java-tools build/joram/ready
ifdef URL
	java $(JAVA_FLAGS) -cp 'build/joram:build/joram/*:tests/joram:$(JAR)' Joram '$(URL)'
else
	$(PYTHON) -m pytest tests/joram/on_both_brokers.py
endif

APPLICATIONS := build/applications

$(APPLICATIONS)/lib/ready: tests/applications/pom.xml
	rm -rf $(@D)
	$(MVN_DEPENDENCY):copy-dependencies -f $< -DoutputDirectory=$(abspath $(@D))
	touch $@

# The applications are compiled without Tenantry's jar, which shows that they know nothing of it.
test-applications: build java-tools $(APPLICATIONS)/lib/ready
	javac -Xlint:all,-path,-classfile -Werror -proc:none -cp '$(APPLICATIONS)/lib/*' -d $(APPLICATIONS)/classes \
		$(wildcard tests/applications/shop/*.java)
	$(PYTHON) -m pytest tests/applications/five_lifetimes.py

tests/browser/node_modules/ready: tests/browser/package-lock.json
	cd tests/browser && npm ci --silent --ignore-scripts
	touch $@

# Needs Debian's chromium and libnss3-tools.
test-browser: build java-tools build/activemq-6.3.3/ready tests/browser/node_modules/ready
	$(PYTHON) -m pytest tests/browser/in_chromium.py
