# Exports two kernels as C, and builds a program that needs only the NVIDIA driver: `make run`.

HERE := $(dir $(lastword $(MAKEFILE_LIST)))
BUILD ?= build
PYTHON ?= python3
ARCH ?= sm_90
CFLAGS ?= -O2 -Wall -Wextra
# cuda.h is in the NVIDIA wheels that tiledsl depends on, and in every CUDA toolkit.
CUDA_INCLUDE ?= $(shell $(PYTHON) -c 'from tiledsl.codegen_ptx.toolkits import find_tool; \
	print(find_tool("include/cuda.h", "nvidia-cuda-runtime").parent)')
# A driver always has libcuda.so.1, but libcuda.so may come only with a toolkit.
LIBCUDA ?= -l:libcuda.so.1

$(BUILD)/check: $(HERE)check.c $(BUILD)/matmul.c $(BUILD)/attention.c
	$(CC) -std=c11 $(CFLAGS) -isystem "$(CUDA_INCLUDE)" -I$(BUILD) $^ $(LDFLAGS) $(LIBCUDA) -lm -o $@

$(BUILD)/matmul.c: $(HERE)../matmul.py
	mkdir -p $(BUILD)
	$(PYTHON) -m tiledsl compile $< --arch $(ARCH) --signature "bf16[M,K], bf16[K,N], bf16[M,N]" -o $@

$(BUILD)/attention.c: $(HERE)../attention.py
	mkdir -p $(BUILD)
	$(PYTHON) -m tiledsl compile $< --arch $(ARCH) --const causal=True -o $@ \
		--signature "bf16[B,H,S,128], bf16[B,H,S,128], bf16[B,H,S,128], bf16[B,H,S,128]"

.PHONY: run
run: $(BUILD)/check
	$<
