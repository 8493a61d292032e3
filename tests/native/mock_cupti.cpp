// The two calls by which CUPTI's recording is switched, and what they last said of kernels.
namespace {
constexpr int kConcurrentKernel = 10;
int g_records_kernels = 1;

int set(int kind, int recording) {
  if (kind == kConcurrentKernel) g_records_kernels = recording;
  return 0;
}
}  // namespace

extern "C" {
int cuptiActivityEnable(int kind) { return set(kind, 1); }
int cuptiActivityDisable(int kind) { return set(kind, 0); }
int records_kernels() { return g_records_kernels; }
}
