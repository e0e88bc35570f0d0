# The objects of the executor and its cases. building.py sets BUILD, NVCC and INCLUDES, and links.
CXXFLAGS := -std=c++20 -O2 -march=native -ffp-contract=off -fno-strict-aliasing -Wall \
  -Wno-unknown-pragmas -I. $(INCLUDES)
CASES := $(patsubst cases/%.cc,$(BUILD)/%.o,$(wildcard cases/*.cc))

all: $(BUILD)/cutlass_gemms.o $(BUILD)/executor.o $(CASES)

# Only as far as PTX, which is kept beside the object.
$(BUILD)/cutlass_gemms.o: cases/cutlass_gemms.cu cases/cutlass_gemms.h
	mkdir -p $(BUILD)/nvcc
	$(NVCC) -std=c++20 -DNDEBUG --expt-relaxed-constexpr -gencode arch=compute_90a,code=compute_90a \
	  $(INCLUDES) --keep --keep-dir=$(BUILD)/nvcc -c $< -o $@
	mv $(BUILD)/nvcc/cutlass_gemms.ptx $(BUILD)
	rm -r $(BUILD)/nvcc

# As one unit, which both compiles and runs faster.
$(BUILD)/executor.o: $(wildcard executor/*)
	$(CXX) $(CXXFLAGS) -O3 $(addprefix -include ,$(filter %.cc,$^)) -xc++ -c /dev/null -o $@

$(BUILD)/%.o: cases/%.cc
	$(CXX) $(CXXFLAGS) -MMD -MP -c $< -o $@

-include $(CASES:.o=.d)
