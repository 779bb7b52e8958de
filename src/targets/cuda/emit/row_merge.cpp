#include "targets/cuda/emit/row_merge.h"

#include <map>

namespace ferrite::cuda {

RowMerge::RowMerge(KernelText& kernel)
    : kernel_(kernel), warps_(kernel.tiling.inner_threads / kWarp) {
  const int cluster = kernel.tiling.cluster;
  std::map<int, Lines> sizes;  // of the slots of each sweep
  for (OpId id = 0; id < kernel.body.size(); ++id) {
    if (kernel.body[id].kind != OpKind::Reduce || (warps_ <= 1 && cluster == 1)) continue;
    kernel.out.line("__shared__ Words<", kernel.state_type(id), "> slots", id, "[",
                    cluster * kernel.block_threads() / kWarp, "];");
    sizes[kernel.placements[id].pass].push_back(cat("sizeof(slots", id, ")"));
  }
  if (cluster == 1 || sizes.empty()) return;
  kernel.out.line("__shared__ u64 barriers[", sizes.size(), "];");
  kernel.out.open("if (threadIdx.x == 0)");
  for (const auto& [pass, terms] : sizes) {
    kernel.out.line("ptx_expect_bytes(&barriers[", pass - 1, "], ", sum_of(terms), ");");
  }
  kernel.out.close();
  kernel.out.line("ptx_cluster_arrive();");
}

void RowMerge::merge(const std::vector<OpId>& reduces) {
  if (kernel_.tiling.cluster > 1) {
    merge_in_cluster(reduces);
  } else if (warps_ > 1) {
    merge_in_block(reduces);
  } else if (kernel_.tiling.inner_threads > 1) {
    for (const OpId id : reduces) {
      kernel_.out.line("a", id, " = warp_merge<1, ", kernel_.tiling.inner_threads, ">(a", id, ");");
    }
  }
  ++merges_;
}

void RowMerge::merge_in_block(const std::vector<OpId>& reduces) {
  const std::string own_slots =
      kernel_.tiling.outer_threads > 1 ? cat(" + row_in_block * ", warps_) : "";
  for (const OpId id : reduces) kernel_.out.line("publish(a", id, ", slots", id, ");");
  kernel_.out.line("__syncthreads();");
  for (const OpId id : reduces) {
    kernel_.out.line("a", id, " = collect<", warps_, ">(slots", id, own_slots, ");");
  }
}

// No block can finish before all that was sent to it has arrived, so none is sent to once gone.
void RowMerge::merge_in_cluster(const std::vector<OpId>& reduces) {
  const int cluster = kernel_.tiling.cluster;
  const std::string barrier = cat("&barriers[", merges_, "]");
  if (merges_ == 0) kernel_.out.line("ptx_cluster_wait();  // for every block's barriers");
  for (const OpId id : reduces) {
    kernel_.out.line("publish_to_cluster<", cluster, ", ", warps_, ">(a", id, ", slots", id, ", ",
                     barrier, ");");
  }
  kernel_.out.line("await_cluster(", barrier, ");");
  for (const OpId id : reduces) {
    kernel_.out.line("a", id, " = collect<", cluster * warps_, ">(slots", id, ");");
  }
}

// With two merges or more, each one's barrier protects the slots of the others.
void RowMerge::end_row() {
  if (warps_ > 1 && merges_ == 1) kernel_.out.line("__syncthreads();");
}

}  // namespace ferrite::cuda
