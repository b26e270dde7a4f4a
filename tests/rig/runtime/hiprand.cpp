// Stands in for libhiprand. DeepSpeed makes a host generator, but draws only in its kernels.
extern "C" {
int hiprandCreateGenerator() { return 0; }
int hiprandSetPseudoRandomGeneratorSeed() { return 0; }
}
