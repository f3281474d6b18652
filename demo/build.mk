.PHONY: run

run: java-tools
	@demo/run
