C_VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
C_SOURCES := $(wildcard bench/*.c ffi-c/examples/*.c ffi-c/tests/*.c)

.PHONY: header bench-signing

# The header and the pkg-config file go beside the libraries, as they lie in dist/.
build:: rust
	install -p -m 644 ffi-c/include/tenantry.h $(OUT)/
	sed 's/@VERSION@/$(C_VERSION)/' ffi-c/tenantry.pc.in > $(OUT)/tenantry.pc

lint::
	clang-format --dry-run --Werror $(C_SOURCES)

package::
	cp $(addprefix $(OUT)/,libtenantry.so libtenantry.a tenantry.h tenantry.pc) dist/

header:
	TENANTRY_WRITE_HEADER=1 cargo test --locked --workspace --lib the_committed_header

bench-signing:
	$(MAKE) PROFILE=release build java-tools
	cargo build --locked --workspace --release --example ring_speed
	$(CC) -O2 -Wall -Wextra -Werror -o build/bench-signing bench/signing.c -Itarget/release target/release/libtenantry.a \
		-lpthread -ldl -lm
	$(PYTHON) bench/signing.py target/release/examples/ring_speed build/bench-signing
	rm -rf build/bench-java
	taskset -c 0 java -cp build/java:$(JAR) SigningSpeed target/release/examples/ring_speed build/bench-java
