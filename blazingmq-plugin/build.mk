BLAZINGMQ_BUILD := $(OUT)/blazingmq

lint::
	clang-format --dry-run --Werror $(wildcard blazingmq-plugin/*/*.cpp blazingmq-plugin/*/*.h)

ifdef BLAZINGMQ_PREFIX
build:: rust
	install -p -m 644 ffi-c/include/tenantry.h $(OUT)/
	cmake -S blazingmq-plugin -B $(BLAZINGMQ_BUILD) -DBLAZINGMQ_PREFIX="$(abspath $(BLAZINGMQ_PREFIX))" \
		-DTENANTRY_DIR="$(abspath $(OUT))" -DCMAKE_BUILD_TYPE=$(if $(filter dev,$(PROFILE)),None,Release)
	cmake --build $(BLAZINGMQ_BUILD)

package::
	cp $(BLAZINGMQ_BUILD)/libtenantry_blazingmq.so dist/
else
check::
	@echo "BLAZINGMQ_PREFIX is not set: the tests against a real BlazingMQ broker are skipped."
endif
