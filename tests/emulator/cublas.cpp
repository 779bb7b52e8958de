// The part of cuBLASLt that Ferrite calls, for fp32 and fp64, on the host.
#include <array>
#include <cstdint>
#include <cstring>

namespace {

// Attributes are kept by their number, and the constructor's arguments after them.
using Object = std::array<int64_t, 16>;
enum Slot : uint8_t {
  kTransposeA = 3,
  kTransposeB = 4,
  kBatchCount = 5,
  kBatchStride = 6,
  kEpilogue = 7,
  kBias = 8,
  kType = 12,
  kRows = 13,
  kColumns = 14,
  kLeading = 15,
};
constexpr int kInvalid = 7, kUnsupported = 15, kBiasEpilogue = 4, kHeuristicBytes = 96;

int create(Object** object) {
  *object = new Object{};
  return 0;
}

int destroy(Object* object) {
  delete object;
  return 0;
}

int set(Object* object, int attribute, const void* value, size_t bytes) {
  std::memcpy(&object->at(attribute), value, bytes);
  return 0;
}

template <typename T>
struct Matrix {
  T* data;
  const Object& layout;
  bool transposed = false;

  int64_t rows() const { return layout[transposed ? kColumns : kRows]; }
  int64_t columns() const { return layout[transposed ? kRows : kColumns]; }
  T& at(int64_t batch, int64_t i, int64_t j) const {
    return data[batch * layout[kBatchStride] +
                (transposed ? j + i * layout[kLeading] : i + j * layout[kLeading])];
  }
};

template <typename T>
int multiply(const Object& operation, T alpha, Matrix<T> a, Matrix<T> b, Matrix<T> d) {
  if (a.rows() != d.rows() || b.columns() != d.columns() || a.columns() != b.rows())
    return kInvalid;
  const T* bias = nullptr;
  if (operation[kEpilogue] == kBiasEpilogue)
    std::memcpy(static_cast<void*>(&bias), &operation[kBias], sizeof(bias));
  for (int64_t batch = 0; batch < d.layout[kBatchCount]; ++batch) {
    for (int64_t j = 0; j < d.columns(); ++j) {
      for (int64_t i = 0; i < d.rows(); ++i) {
        double sum = 0;
        for (int64_t k = 0; k < a.columns(); ++k)
          sum += double{a.at(batch, i, k)} * b.at(batch, k, j);
        d.at(batch, i, j) = static_cast<T>(alpha * sum + (bias != nullptr ? bias[i] : 0));
      }
    }
  }
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

size_t cublasLtGetVersion() { return 0; }
const char* cublasLtGetStatusString(int /*status*/) { return "an invalid value"; }
int cublasLtCreate(void** /*handle*/) { return 0; }

int cublasLtMatmulDescCreate(Object** object, int /*compute*/, int /*scale*/) {
  return create(object);
}
int cublasLtMatmulPreferenceCreate(Object** object) { return create(object); }
int cublasLtMatrixLayoutCreate(Object** object, int type, int64_t rows, int64_t columns,
                               int64_t leading) {
  if (leading < rows) return kInvalid;
  create(object);
  Object& layout = **object;
  layout[kType] = type;
  layout[kRows] = rows;
  layout[kColumns] = columns;
  layout[kLeading] = leading;
  layout[kBatchCount] = 1;
  return 0;
}

int cublasLtMatmulDescDestroy(Object* object) { return destroy(object); }
int cublasLtMatmulPreferenceDestroy(Object* object) { return destroy(object); }
int cublasLtMatrixLayoutDestroy(Object* object) { return destroy(object); }

int cublasLtMatmulDescSetAttribute(Object* object, int attribute, const void* value, size_t bytes) {
  return set(object, attribute, value, bytes);
}
int cublasLtMatmulPreferenceSetAttribute(Object* object, int attribute, const void* value,
                                         size_t bytes) {
  return set(object, attribute, value, bytes);
}
int cublasLtMatrixLayoutSetAttribute(Object* object, int attribute, const void* value,
                                     size_t bytes) {
  return set(object, attribute, value, bytes);
}

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, Object* /*operation*/, Object* a,
                                   Object* /*b*/, Object* /*c*/, Object* /*d*/,
                                   Object* /*preference*/, int most, void* results, int* count) {
  if ((*a)[kType] > 1) return kUnsupported;
  std::memset(results, 0, static_cast<size_t>(most) * kHeuristicBytes);
  *count = most;
  return 0;
}

int cublasLtMatmul(void* /*handle*/, const Object* operation, const void* alpha, void* a,
                   const Object* a_layout, void* b, const Object* b_layout, const void* /*beta*/,
                   void* /*c*/, const Object* /*c_layout*/, void* d, const Object* d_layout) {
  const auto as = [&]<typename T>(T /*type*/) {
    return multiply<T>(*operation, *static_cast<const T*>(alpha),
                       {static_cast<T*>(a), *a_layout, (*operation)[kTransposeA] != 0},
                       {static_cast<T*>(b), *b_layout, (*operation)[kTransposeB] != 0},
                       {static_cast<T*>(d), *d_layout});
  };
  return (*d_layout)[kType] == 0 ? as(0.0F) : as(0.0);
}
}
// NOLINTEND(readability-identifier-naming)
