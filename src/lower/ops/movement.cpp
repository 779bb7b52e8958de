// Operators that copy, convert, join and pad.
#include <algorithm>
#include <cmath>

#include "ir/layout.h"
#include "lower/registry.h"
#include "lower/views.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

// Every element of a cat tests each piece, so past this many each is copied by a nest of its own.
constexpr size_t kMostPiecesInOneNest = 8;
// Past this many, building a kernel for each would take longer than it could ever save.
constexpr size_t kMostPiecesWithOwnKernels = 32;
constexpr double kSmallCat = 1 << 16;  // elements; likewise
constexpr size_t kNarrowPiecesAtOnce = 16;
constexpr double kNarrowRunBytes = 32;

constexpr double kMostRoundedToE4m3 = 464;  // halfway from 448 to the step that it lacks

Tensor local_tensor(const Builder& b, std::string_view name) {
  Tensor tensor = b.tensor(name);
  if (tensor.device != b.device()) throw Unsupported("it copies between devices");
  return tensor;
}

// A cast that the user wrote always rounds.
Tensor converted(Builder& b, const TensorType& type, const Tensor& source) {
  const bool overflows_to_nan =
      type.dtype == DType::E4M3 && source.dtype != type.dtype && !b.options().saturates_e4m3;
  Tensor result = b.map(type, [&](Point& p) {
    if (!overflows_to_nan) return p(source);
    const Scalar x = p(source).to(DType::F32);
    return where(abs(x) > kMostRoundedToE4m3, x.like(NAN), x);
  });
  if (source.dtype != type.dtype) b.keep_rounding(is_float(type.dtype) ? result : source);
  return result;
}

Lowering copy_of(const char* source) {
  return [source](Builder& b) {
    if (b.flag("pin_memory")) throw Unsupported("its result is in pinned memory");
    // Under vmap a number is cast as if it were a tensor.
    if (!b.is_tensor(source)) {
      if (is_fp8(b.result_type().dtype)) throw Unsupported("it casts a number to fp8");
      b.keep_rounding(b.define([&](Point& p) { return p.fitting(source, b.result_type().dtype); }));
      return;
    }
    b.set_result(0, converted(b, b.result_type(), local_tensor(b, source)));
  };
}

// Through a temporary, as the source may read the destination. Fusion removes it where it can.
void copy_in_place(Builder& b) {
  const Tensor destination = b.tensor("self");
  TensorType type = destination;
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.strides[dim] == 0 && type.sizes[dim] != 1) throw Unsupported("its elements overlap");
  }
  if (!is_dense(type)) type.strides = contiguous_strides(type.sizes);
  const Tensor source = converted(b, type, local_tensor(b, "src"));
  Step* step =
      b.loop(type.sizes, {}, [&](Point& p) { p.store(destination, p.index(), p(source)); });
  if (step != nullptr) step->mutates = true;
  b.set_result(0, destination);
}

// Hides what tells one piece of a cat from another. A map is inlined by its own coordinates.
void hide_layout(Builder& b, Tensor& piece, int dim) {
  if (b.layout_if_defined(piece.buffer) != nullptr) return;
  piece.offset = b.hidden(piece.offset);
  if (piece.sizes[dim] == 1) return;
  piece.sizes[dim] = b.hidden(piece.sizes[dim], 2);
  for (int outer = 0; outer < dim; ++outer) {
    if (piece.strides[outer] != 1) piece.strides[outer] = b.hidden(piece.strides[outer]);
  }
}

void copy_pieces(Builder& b, std::vector<Tensor> pieces, const std::vector<Expr>& starts, int dim) {
  const TensorType& type = b.result_type();
  const Tensor result = b.allocate_for_pieces(type);
  const bool shares_kernels =
      pieces.size() > kMostPiecesWithOwnKernels || nominal(type.elements()) <= kSmallCat;
  // Narrow pieces are copied several at a time, as they share the result's cache lines.
  const auto is_narrow = [&](const Tensor& piece) {
    const double run = nominal(type.strides[dim] * piece.sizes[dim]);
    return run * byte_size(type.dtype) < kNarrowRunBytes && run < nominal(piece.elements()) &&
           (!shares_kernels || piece.sizes[dim] == 1);
  };
  for (size_t first = 0, end = 0; first < pieces.size(); first = end) {
    end = first + 1;
    while (end < std::min(pieces.size(), first + kNarrowPiecesAtOnce) && is_narrow(pieces[first]) &&
           pieces[end].sizes == pieces[first].sizes)
      ++end;
    for (size_t i = first; shares_kernels && i < end; ++i) hide_layout(b, pieces[i], dim);
    const Expr start = shares_kernels ? b.hidden(starts[first]) : starts[first];
    const auto part = [&](size_t i) {
      return narrowed(result, dim, start + starts[i] - starts[first], pieces[i].sizes[dim]);
    };
    Step* const step = b.scatter(part(first).sizes, [&](Point& p) {
      for (size_t i = first; i < end; ++i) p.store(part(i), p.index(), p(pieces[i]));
    });
    if (step != nullptr) step->is_piece = !shares_kernels;
  }
  b.set_result(0, result);
}

void concatenate(Builder& b) {
  const TensorType& type = b.result_type();
  const int dim = b.dim("dim", type.rank());
  std::vector<Tensor> pieces;
  std::vector<Expr> starts{0};
  for (const Argument& argument : b.list("tensors")) {
    const Tensor piece = b.tensor(argument);
    if (piece.elements() == 0) continue;
    Shape expected = type.sizes;
    if (piece.rank() == type.rank()) expected[dim] = piece.sizes[dim];
    b.require_shape("tensors", piece.sizes, expected);
    pieces.push_back(piece);
    starts.push_back(starts.back() + piece.sizes[dim]);
  }
  if (pieces.empty() || pieces.size() > kMostPiecesInOneNest) {
    return copy_pieces(b, std::move(pieces), starts, dim);
  }
  b.define([&](Point& p) {
    Scalar value;
    for (size_t i = 0; i < pieces.size(); ++i) {
      const Expr own = p[dim] - starts[i];
      const Scalar inside = p.within(own, pieces[i].sizes[dim]);
      Scalar element = p.at(pieces[i], p.with(dim, own), inside);
      if (pieces[i].dtype != type.dtype) element = element.rounded_to(type.dtype);
      value = i == 0 ? element : where(inside, element, value);
    }
    return value;
  });
}

// Calls `visit(dim, before)` for each padded dimension.
template <typename Visit>
void for_each_padding(const Shape& amounts, int rank, const Visit& visit) {
  for (size_t i = 0; i < amounts.size(); i += 2)
    visit(rank - 1 - static_cast<int>(i / 2), amounts[i]);
}

void pad_with_constant(Builder& b) {
  const Tensor x = b.tensor("self");
  b.define([&](Point& p) {
    Shape index = p.index();
    Scalar inside = p.constant(DType::Bool, 1);
    for_each_padding(b.sizes("pad"), x.rank(), [&](int dim, const Expr& before) {
      index[dim] = index[dim] - before;
      inside = inside & p.within(index[dim], x.sizes[dim]);
    });
    return where(inside, p.at(x, index, inside), p.fitting("value", x.dtype));
  });
}

// `fold` brings a coordinate into [0, last].
Lowering pad_by(Expr (*fold)(const Expr& coordinate, const Expr& last)) {
  return [fold](Builder& b) {
    const Tensor x = b.tensor("self");
    b.define([&](Point& p) {
      Shape index = p.index();
      for_each_padding(b.sizes("padding"), x.rank(), [&](int dim, const Expr& before) {
        index[dim] = fold(index[dim] - before, x.sizes[dim] - 1);
      });
      return p.at(x, index);
    });
  };
}

Expr reflected(const Expr& coordinate, const Expr& last) {
  const Expr positive = max(coordinate, -coordinate);
  return max(min(positive, 2 * last - positive), 0);
}

Expr clamped(const Expr& coordinate, const Expr& last) { return min(max(coordinate, 0), last); }

// Reads `self` at the index that `move` makes of each point's.
Lowering rearranged(void (*move)(const Builder&, const Tensor&, Shape&)) {
  return [move](Builder& b) {
    const Tensor x = b.tensor("self");
    b.define([&](Point& p) {
      Shape index = p.index();
      if (x.rank() > 0) move(b, x, index);
      return p.at(x, index);
    });
  };
}

void flip(const Builder& b, const Tensor& x, Shape& index) {
  for (const int64_t given : b.integers("dims")) {
    const int dim = wrapped_dim(given, x.rank());
    index[dim] = x.sizes[dim] - 1 - index[dim];
  }
}

void roll(const Builder& b, const Tensor& x, Shape& index) {
  const Shape shifts = b.sizes("shifts");
  const std::vector<int64_t> dims = b.integers("dims");
  const auto rolled = [](const Expr& position, const Expr& shift, const Expr& size) {
    return mod(position + mod(-shift, size), size);
  };
  if (dims.empty()) {
    index = delinearize(rolled(linearize(index, x.sizes), shifts.at(0), x.elements()), x.sizes);
  }
  for (size_t i = 0; i < dims.size(); ++i) {
    const int dim = wrapped_dim(dims[i], x.rank());
    index[dim] = rolled(index[dim], shifts.at(i), x.sizes[dim]);
  }
}

void repeat(const Builder& /*b*/, const Tensor& x, Shape& index) {
  index.erase(index.begin(), index.end() - x.rank());
  for (int dim = 0; dim < x.rank(); ++dim) index[dim] = mod(index[dim], x.sizes[dim]);
}

Lowering triangle(int side) {
  return [side](Builder& b) {
    const Tensor x = b.tensor("self");
    b.define([&](Point& p) {
      const Expr above = p[x.rank() - 1] - p[x.rank() - 2] - b.size("diagonal");
      return where(p.nonnegative(above * side), p(x), 0);
    });
  };
}

// A position that counts from the end if negative.
Expr from_front(const Expr& position, const Expr& size) {
  if (is_nonnegative(position)) return position;
  if (is_at_most(position, -1)) return position + size;
  throw Unsupported("the sign of a position is not known");
}

// The result is `source` where `inside`; elsewhere `self`, or zero in a backward.
Scalar over_background(Builder& b, Point& p, Scalar inside, const Tensor& source,
                       const Shape& index) {
  const DType dtype = b.result_type().dtype;
  const Scalar background = b.has("self") ? p("self", dtype) : p.constant(dtype, 0);
  if (source.elements() == 0) return background;
  const Scalar value = p.at(source, index, inside);
  return where(inside, source.dtype == dtype ? value : value.rounded_to(dtype), background);
}

// It must have the sizes of the part of the result that it fills.
Tensor scattered_source(Builder& b, const Shape& part) {
  const char* name = b.has("src") ? "src" : "grad_output";
  const Tensor source = local_tensor(b, name);
  b.require_shape(name, source.sizes, part);
  return source;
}

// A slice's bound, which counts from the end if it is negative, within [0, size].
Expr slice_bound(const Expr& given, const Expr& size) {
  if (given == kNoUpperBound) return size;  // as an open end is traced
  if (is_nonnegative(given)) return min(given, size);
  const Expr is_negative = min(max(-given, 0), 1);
  return min(max(given + is_negative * size, 0), size);
}

void slice_scatter(Builder& b) {
  Shape part = b.result_type().sizes;
  if (part.empty()) throw Unsupported("it slices a scalar");
  const int dim = b.dim("dim", b.result_type().rank());
  const Expr size = part[dim];
  const Expr start = b.has("start") ? slice_bound(b.size("start"), size) : 0;
  const Expr end = b.has("end") ? slice_bound(b.size("end"), size) : size;
  const Expr step = b.size("step");
  if (!is_at_most(1, step)) throw Unsupported("its step may not be positive");
  part[dim] = ceil_div(max(end - start, 0), step);
  const Tensor source = scattered_source(b, part);
  b.define([&](Point& p) {
    const Expr distance = p[dim] - start;
    const Scalar inside =
        p.within(distance, source.sizes[dim] * step) & p.nonnegative(-mod(distance, step));
    return over_background(b, p, inside, source, p.with(dim, floor_div(distance, step)));
  });
}

void select_scatter(Builder& b) {
  const int dim = b.dim("dim", b.result_type().rank());
  Shape part = b.result_type().sizes;
  if (part.empty()) throw Unsupported("it selects from a scalar");
  const Expr position = from_front(b.size("index"), part[dim]);
  b.require({"`index`", b.size("index"), -part[dim], part[dim] - 1});
  part.erase(part.begin() + dim);
  const Tensor source = unsqueezed(scattered_source(b, part), {dim});
  b.define([&](Point& p) {
    return over_background(b, p, p.within(p[dim] - position, 1), source, p.index());
  });
}

void diagonal_scatter(Builder& b) {
  const int rank = b.result_type().rank();
  const int first = b.dim("dim1", rank);
  const int second = b.dim("dim2", rank);
  const int64_t offset = b.integer("offset");
  if (first == second) throw Unsupported("its two dimensions are one");
  const Dims others = other_dims({std::min(first, second), std::max(first, second)}, rank);
  const Shape& sizes = b.result_type().sizes;
  Shape part;
  for (const int dim : others) part.push_back(sizes[dim]);
  part.push_back(max(min(sizes[first] + std::min<int64_t>(offset, 0),
                         sizes[second] - std::max<int64_t>(offset, 0)),
                     0));
  const Tensor source = scattered_source(b, part);
  b.define([&](Point& p) {
    Shape index;
    for (const int dim : others) index.push_back(p[dim]);
    index.push_back(offset >= 0 ? p[first] : p[second]);
    const Scalar inside = p.within(p[second] - p[first] - offset, 1);
    return over_background(b, p, inside, source, index);
  });
}

}  // namespace

void add_movement(Registry& r) {
  r.add("clone lift_fresh_copy _to_copy", copy_of("self"));
  r.add("prims::convert_element_type", copy_of("a"));
  r.add("copy", copy_of("src"));
  r.add("copy_", copy_in_place);
  r.add("cat", concatenate);
  r.add("constant_pad_nd", pad_with_constant);
  r.add("reflection_pad1d reflection_pad2d reflection_pad3d", pad_by(reflected));
  r.add("replication_pad1d replication_pad2d replication_pad3d", pad_by(clamped));
  r.add("flip", rearranged(flip));
  r.add("roll", rearranged(roll));
  r.add("repeat", rearranged(repeat));
  r.add("triu", triangle(1));
  r.add("tril", triangle(-1));
  r.add("slice_scatter slice_backward", slice_scatter);
  r.add("select_scatter select_backward", select_scatter);
  r.add("diagonal_scatter diagonal_backward", diagonal_scatter);
}

}  // namespace ferrite
