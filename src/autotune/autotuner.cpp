#include "autotune/autotuner.h"

#include <algorithm>
#include <mutex>

#include "autotune/disk_cache.h"
#include "autotune/jit_kernel.h"
#include "autotune/progress.h"
#include "runtime/counters.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

// One launch is a noisy measure, so a few candidates go through whatever it says. More do if they
// are near the best, up to a share of the pool.
constexpr size_t kFewestContenders = 3;
constexpr size_t kPoolPerContender = 5;
constexpr double kNearRatio = 1.25;

constexpr double kClearWinRatio = 0.98;

struct Timing {
  int candidate;
  double seconds;  // of its best launch: noise only ever adds time
  double weight = 1;

  double score() const { return seconds * weight; }
};

void rank(std::vector<Timing>& timings) {
  std::stable_sort(timings.begin(), timings.end(),
                   [](const Timing& a, const Timing& b) { return a.score() < b.score(); });
}

void keep_contenders(std::vector<Timing>& ranked) {
  size_t kept = std::min(kFewestContenders, ranked.size());
  while (kept < ranked.size() / kPoolPerContender &&
         ranked[kept].seconds <= ranked[0].seconds * kNearRatio) {
    ++kept;
  }
  // The heuristic's choice is not lost to one unlucky launch: it takes the last place.
  const auto first = std::ranges::find(ranked, 0, &Timing::candidate);
  if (first != ranked.end() && first >= ranked.begin() + static_cast<int64_t>(kept)) {
    ranked[kept - 1] = *first;
  }
  ranked.resize(kept);
}

// Candidates take turns, so that a drifting clock or a busy neighbour hits all alike.
void run_round(const Target& target, void* stream, std::span<const Candidate> candidates,
               int launches, std::vector<Timing>& timings) {
  std::vector<std::function<void()>> turns;
  for (int launch = 0; launch < launches; ++launch) {
    for (const Timing& timing : timings) turns.push_back(candidates[timing.candidate].launch);
  }
  const std::vector<double> seconds = target.time(stream, turns);
  count(&Counters::timed_launches, std::ssize(turns));
  for (size_t turn = 0; turn < seconds.size(); ++turn) {
    double& best = timings[turn % timings.size()].seconds;
    best = std::min(best, seconds[turn]);
  }
}

int fastest(const Target& target, void* stream, std::span<const Candidate> candidates,
            const TuningRules& rules, Host& host, const std::function<void(int)>& on_failure) {
  static std::mutex timing_mutex;  // two searches at once would time each other
  const std::lock_guard lock(timing_mutex);
  const Stopwatch stopwatch(&Counters::seconds_timing);
  std::vector<Timing> timings;
  for (int i = 0; i < candidates.size(); ++i) {
    check_interrupt();
    try {
      timings.push_back({i, target.time(stream, {&candidates[i].launch, 1}).at(0),
                         i == 0 && rules.favours_first ? kClearWinRatio : 1});
      count(&Counters::timed_launches);
    } catch (const std::exception&) {
      on_failure(i);
    }
  }
  if (timings.empty()) return -1;
  rank(timings);
  if (rules.screens) keep_contenders(timings);
  // The first launch found the caches as the one before had left them, so it only screens.
  for (Timing& timing : timings) timing.seconds = std::numeric_limits<double>::infinity();
  for (int round = 0; round < rules.rounds && timings.size() > 1; ++round) {
    check_interrupt();
    run_round(target, stream, candidates, rules.launches, timings);
    rank(timings);
    for (const auto& [candidate, seconds, weight] : timings)
      host.log(Host::Level::Debug,
               cat("`", candidates[candidate].name, "` takes ", seconds * 1e6, " us"));
    if (rules.screens) timings.resize((timings.size() + 1) / 2);
  }
  return timings.front().candidate;
}

// The winners of this process, so that layers agree on one even without a disk.
class Winners {
 public:
  std::optional<std::string> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = names_.find(key);
    return found == names_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const std::string& key, const std::string& name) {
    const std::scoped_lock lock(mutex_);
    if (names_.size() >= kMostRemembered) names_.clear();
    names_[key] = name;
  }

 private:
  static constexpr size_t kMostRemembered = 8192;
  std::mutex mutex_;
  std::map<std::string, std::string> names_;
};

struct Overriding {
  std::mutex mutex;
  std::shared_ptr<const Override> choose;
};

Overriding& overriding() {
  static auto* const state = new Overriding;
  return *state;
}

}  // namespace

void override_choices(Override choose) {
  const std::scoped_lock lock(overriding().mutex);
  overriding().choose = choose ? std::make_shared<const Override>(std::move(choose)) : nullptr;
}

std::optional<int> overridden(const std::vector<std::string>& names) {
  std::unique_lock lock(overriding().mutex);
  const std::shared_ptr<const Override> choose = overriding().choose;
  lock.unlock();
  return choose ? (*choose)(names) : std::nullopt;
}

std::string Autotuner::disk_key(const std::string& key) const {
  const Chip& chip = target_->chip();
  return cat("tuning\n", target_->fingerprint(), "\n", chip.name, " x ", chip.cores, "\n", key);
}

std::optional<std::string> Autotuner::recall(const std::string& key, Host& host) const {
  const std::shared_ptr<DiskCache> cache = disk_cache();
  return cache ? cache->get(disk_key(key), host) : std::nullopt;
}

int Autotuner::autotune(const std::string& key, std::span<const Candidate> candidates,
                        const TuningRules& rules, void* stream, Host& host,
                        const std::function<void(int)>& on_failure) const {
  const int winner = fastest(*target_, stream, candidates, rules, host, on_failure);
  if (const std::shared_ptr<DiskCache> cache = disk_cache(); cache && winner >= 0)
    cache->put(disk_key(key), candidates[winner].name, host);
  return winner;
}

std::optional<int> Autotuner::choose(const std::string& key, std::span<const Candidate> candidates,
                                     const TuningRules& rules, void* stream, Host& host) {
  static Winners winners;
  const auto position_of = [&](const std::optional<std::string>& name) -> std::optional<int> {
    const auto found = std::ranges::find(candidates, name, &Candidate::name);
    if (found == candidates.end()) return std::nullopt;
    return static_cast<int>(found - candidates.begin());
  };
  std::vector<std::string> names(candidates.size());
  std::ranges::transform(candidates, names.begin(), &Candidate::name);
  std::optional<int> chosen = overridden(names);
  if (chosen) return chosen;
  host.unblocked([&] {
    chosen = position_of(winners.find(disk_key(key)));
    if (!chosen) chosen = position_of(recall(key, host));
    if (!chosen && target_->can_time(stream)) {
      with_progress(host, 1, [&] {
        chosen = position_of(time_from_cold(key, candidates, rules, stream, host));
      });
    }
    if (chosen) winners.add(disk_key(key), candidates[*chosen].name);
  });
  return chosen;
}

// A first launch may build a kernel, and tune it, so it comes before the timing and its lock.
std::string Autotuner::time_from_cold(const std::string& key, std::span<const Candidate> candidates,
                                      const TuningRules& rules, void* stream, Host& host) const {
  const auto drop = [&](const Candidate& candidate) {
    host.log(Host::Level::Debug, cat(candidate.name, " failed and is dropped: ", key));
  };
  std::vector<Candidate> working;
  for (const Candidate& candidate : candidates) {
    check_interrupt();
    try {
      candidate.launch();
      working.push_back(candidate);
    } catch (const std::exception&) {
      drop(candidate);
    }
  }
  const Stopwatch stopwatch(&Counters::seconds_preparing);
  const int winner =
      autotune(key, working, rules, stream, host, [&](int failed) { drop(working[failed]); });
  // If all failed, launching the first says why.
  const std::string& name = winner < 0 ? candidates[0].name : working[winner].name;
  host.log(Host::Level::Debug, cat(key, " runs as `", name, "`"));
  return name;
}

void Autotuner::prepare(std::span<const Upcoming> launches, void* stream, Host& host) {
  prepare_kernels(launches, stream, host);
}

}  // namespace ferrite
