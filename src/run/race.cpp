#include "run/race.h"

#include <algorithm>
#include <mutex>

#include "run/counters.h"

namespace ferrite {
namespace {

// One launch is a noisy measure, so a few candidates go through whatever it says. More do if they
// are near the best, up to a share of the pool.
constexpr size_t kFewestContenders = 3;
constexpr size_t kPoolPerContender = 5;
constexpr double kNearRatio = 1.25;

constexpr double kClearWinRatio = 0.98;

struct Entrant {
  int job;
  double seconds;
};

bool is_faster(const Entrant& a, const Entrant& b) { return a.seconds < b.seconds; }

void keep_contenders(std::vector<Entrant>& entrants) {
  std::stable_sort(entrants.begin(), entrants.end(), is_faster);
  size_t kept = std::min(kFewestContenders, entrants.size());
  while (kept < entrants.size() / kPoolPerContender &&
         entrants[kept].seconds <= entrants[0].seconds * kNearRatio) {
    ++kept;
  }
  // The heuristic's choice is not lost to one unlucky launch: it takes the last place.
  const auto first = std::ranges::find(entrants, 0, &Entrant::job);
  if (first != entrants.end() && first >= entrants.begin() + static_cast<int64_t>(kept)) {
    entrants[kept - 1] = *first;
  }
  entrants.resize(kept);
}

// Entrants take turns, so that a drifting clock or a busy neighbour hits all alike.
void measure(const Target& target, void* stream, std::span<const std::function<void()>> jobs,
             int rounds, std::vector<Entrant>& entrants) {
  std::vector<std::function<void()>> turns;
  for (int round = 0; round < rounds; ++round) {
    for (const Entrant& entrant : entrants) turns.push_back(jobs[entrant.job]);
  }
  const std::vector<double> seconds = target.time(stream, turns);
  count(&Counters::timed_launches, std::ssize(turns));
  for (size_t i = 0; i < entrants.size(); ++i) {
    // Noise only ever adds time.
    entrants[i].seconds = seconds[i];
    for (size_t turn = i; turn < seconds.size(); turn += entrants.size()) {
      entrants[i].seconds = std::min(entrants[i].seconds, seconds[turn]);
    }
  }
}

// Two races at once would time each other.
std::mutex track;

}  // namespace

int race(const Target& target, void* stream, std::span<const std::function<void()>> jobs,
         const RaceRules& rules, const std::function<void(int)>& on_failure) {
  const std::lock_guard lock(track);
  const Stopwatch stopwatch(&Counters::seconds_timing);
  std::vector<Entrant> entrants;
  for (int job = 0; job < jobs.size(); ++job) {
    try {
      entrants.push_back({job, target.time(stream, jobs.subspan(job, 1)).at(0)});
      count(&Counters::timed_launches);
    } catch (const std::exception&) {
      on_failure(job);
    }
  }
  if (entrants.empty()) return -1;
  if (rules.screens) keep_contenders(entrants);
  if (entrants.size() > 1) measure(target, stream, jobs, rules.rounds, entrants);
  for (Entrant& entrant : entrants) entrant.seconds *= entrant.job == 0 ? kClearWinRatio : 1;
  return std::min_element(entrants.begin(), entrants.end(), is_faster)->job;
}

}  // namespace ferrite
