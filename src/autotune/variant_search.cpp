#include "autotune/variant_search.h"

#include <algorithm>
#include <set>

#include "autotune/autotuner.h"
#include "autotune/progress.h"
#include "autotune/scratch.h"
#include "codegen/access.h"
#include "codegen/recipe.h"
#include "ir/contraction.h"
#include "runtime/counters.h"
#include "support/integer.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

constexpr int64_t kMostCopies = 32;
// Launches in a row overlap, as a model's do. More would wait for the host.
constexpr size_t kMostLaunchesInARow = 6;

// How much a search may spend.
struct Budget {
  int64_t least_traffic;  // a kernel that moves fewer bytes cannot repay it
  int64_t most_scratch;
  size_t most_candidates;
  int rounds;
};

Budget budget_of(Search search, const Chip& chip) {
  if (search == Search::Wide) return {1, int64_t{2} << 30, std::numeric_limits<size_t>::max(), 3};
  // One round of parallel builds, and data that the chip gets through in milliseconds.
  return {4 << 20, std::min(32 * chip.cores * chip.on_chip_bytes, int64_t{1} << 30),
          static_cast<size_t>(std::clamp(BuildBatch::parallelism(), 2, 6)), 1};
}

std::string launch_text(const Recipe& recipe) {
  std::string text;
  for (const KernelSource& source : recipe.sources) {
    text += cat(source.tasks, " x ", source.threads, "\n", source.text);
    for (const Parameter& parameter : source.parameters) text += cat(parameter.size, "\n");
  }
  return text;
}

// One request's way to its variant: `plan` before the batch is built, and `finish` after.
class Tuning {
 public:
  Tuning(Request& request, void* stream, Host& host)
      : request_(request),
        blueprint_(*request.blueprint),
        target_(*blueprint_.target),
        budget_(budget_of(request.workload.search, target_.chip())),
        scratch_(blueprint_.nest, request.workload.symbols, target_),
        autotuner_(blueprint_.target),
        stream_(stream),
        host_(host) {}

  bool is_timed() const { return recipes_.size() > 1; }

  void plan(BuildBatch& batch) {
    std::set<std::string> seen;
    for (const Tiling& tiling : candidates()) {
      check_interrupt();
      if (recipes_.size() == budget_.most_candidates) break;
      try {
        Recipe recipe =
            make_recipe(blueprint_.name, blueprint_.nest, tiling, request_.workload, target_);
        if (seen.insert(launch_text(recipe)).second) recipes_.push_back(std::move(recipe));
      } catch (const std::exception&) {
        drop(cat(tiling));
      }
    }
    for (const Recipe& recipe : recipes_) batch.add(recipe, target_);
    if (is_timed()) scratch_.add_to(batch);
  }

  void finish(BuildBatch& batch) {
    std::vector<std::shared_ptr<const Variant>> variants;
    for (const Recipe& recipe : recipes_) {
      check_interrupt();
      try {
        variants.push_back(batch.variant(recipe, target_));
      } catch (const std::exception&) {
        drop(recipe.tiling);
      }
    }
    // If none fits, the launch finds that out, and asks for one without clusters.
    const auto misfits = std::ranges::stable_partition(
        variants, [&](const auto& variant) { return variant->fits(stream_); });
    const std::span contenders(variants.begin(), misfits.begin());
    const int winner = is_timed() && !contenders.empty() ? fastest(contenders, batch) : 0;
    if (winner < 0 || variants.empty()) {
      request_.error = first_error_;
      return;
    }
    request_.variant = variants[winner];
    count(&Counters::variants);
    note(cat("runs as `", request_.variant->recipe().tiling, "`"));
  }

 private:
  bool is_worth_timing() const {
    return request_.workload.search != Search::None && checks_every_index(blueprint_.nest) &&
           evaluate(traffic_of(blueprint_.nest), request_.workload.symbols) >=
               budget_.least_traffic &&
           scratch_.bytes() <= budget_.most_scratch;
  }

  // Of the whole wide search, also for a kernel that is not worth one.
  std::optional<Tiling> overriding_tiling() const {
    if (request_.workload.search != Search::Wide) return std::nullopt;
    const std::vector<Tiling> tilings = target_.tilings(blueprint_.nest, request_.workload);
    std::vector<std::string> names(tilings.size());
    std::ranges::transform(tilings, names.begin(),
                           [](const Tiling& tiling) { return cat(tiling); });
    const std::optional<int> chosen = overridden(names);
    return chosen ? std::optional(tilings.at(*chosen)) : std::nullopt;
  }

  std::vector<Tiling> candidates() {
    if (const std::optional<Tiling> tiling = overriding_tiling()) return {*tiling};
    if (!is_worth_timing()) request_.workload.search = Search::None;
    std::vector<Tiling> tilings = target_.tilings(blueprint_.nest, request_.workload);
    if (tilings.size() == 1 || request_.workload.search == Search::None) return {tilings.at(0)};
    const std::optional<std::string> winner = autotuner_.recall(key(), host_);
    for (const Tiling& tiling : tilings) {
      if (winner == cat(tiling)) return {tiling};
    }
    request_.is_provisional = !target_.can_time(stream_);
    if (request_.is_provisional) return {tilings.at(0)};
    return tilings;
  }

  // A model's weights do not stay in the caches from one call to the next, so a matmul that streams
  // them takes turns on enough copies to outgrow the caches.
  size_t scratch_copies() const {
    if (target_.is_tiled() || !Contraction::of(blueprint_.nest)) return 1;
    const Chip& chip = target_.chip();
    return std::min(ceil_quotient(8 * chip.cores * chip.on_chip_bytes, scratch_.bytes()),
                    kMostCopies);
  }

  int fastest(std::span<const std::shared_ptr<const Variant>> variants, BuildBatch& batch) {
    std::vector<Scratch::Buffers> copies(scratch_copies());
    try {
      for (Scratch::Buffers& buffers : copies) buffers = scratch_.fill(batch, stream_, host_);
    } catch (const std::exception& error) {
      note(cat("is not tuned, for want of scratch data: ", error.what()));
      return 0;
    }
    std::vector<Candidate> candidates;
    candidates.reserve(variants.size());
    size_t turn = 0;
    for (const auto& variant : variants) {
      const auto launch = [&] {
        for (size_t i = 0; i < std::min(copies.size(), kMostLaunchesInARow); ++i) {
          variant->launch(request_.workload.symbols, copies[turn++ % copies.size()].pointers,
                          stream_, host_, false);
        }
      };
      candidates.push_back({variant->recipe().tiling, launch});
    }
    return autotuner_.autotune(key(), candidates, {.rounds = budget_.rounds, .screens = screens()},
                               stream_, host_, [&](int failed) { drop(candidates[failed].name); });
  }

  bool screens() const { return blueprint_.options.allows("screening"); }

  std::string key() const {
    return cat(request_.workload.search == Search::Wide ? "wide" : "quick",
               screens() ? "" : " unscreened", "\n", request_.label, "\n",
               identity_of(blueprint_.nest));
  }

  // Called while the candidate's exception is being handled.
  void drop(const std::string& tiling) {
    if (!first_error_) first_error_ = std::current_exception();
    try {
      throw;
    } catch (const std::exception& error) {
      note(cat("drops `", tiling, "`: ", error.what()));
    }
  }

  void note(const std::string& what) {
    host_.log(Host::Level::Debug, cat(blueprint_.name, " (", request_.label, ") ", what));
  }

  Request& request_;
  const Blueprint& blueprint_;
  const Target& target_;
  Budget budget_;
  Scratch scratch_;
  Autotuner autotuner_;
  void* stream_;
  Host& host_;
  std::vector<Recipe> recipes_;
  std::exception_ptr first_error_;
};

}  // namespace

void make_variants(std::span<Request> requests, void* stream, Host& host) {
  BuildBatch batch(host);
  std::vector<Tuning> tunings;
  tunings.reserve(requests.size());
  for (Request& request : requests) tunings.emplace_back(request, stream, host).plan(batch);
  const int total = batch.builds() + static_cast<int>(tunings.size());
  with_progress(host, total, [&] {
    batch.run([&](int built) { host.progress(built, total); });
    int done = batch.builds();
    for (Tuning& tuning : tunings) {
      host.progress(done++, total);
      tuning.finish(batch);
    }
  });
}

void build_candidates(std::span<Request> requests, Host& host) {
  BuildBatch batch(host);
  for (Request& request : requests) Tuning(request, nullptr, host).plan(batch);
  batch.run([](int /*done*/) {});
}

}  // namespace ferrite
