#include "output/holder_totals.h"

#include <algorithm>
#include <utility>

#include "os/clock.h"

namespace gilmon {
namespace {

constexpr size_t kMaxRows = 512;
constexpr size_t kMaxTids = 64;
// As in gilmon/blame/attribution.py: a hold this brief can fall between two samples, and a sample
// stands for no more than so much of such holds.
constexpr int64_t kBrief = 600 * kMicrosecond;
constexpr int64_t kReach = 3 * kMillisecond;

bool is_digit(char character) { return character >= '0' && character <= '9'; }

// A vote is held on each frame, from the outermost inwards, among the stacks that agree so far. The
// function that most of them have there ends up in the row's example.
void vote(HolderRow& row, const Sighting& sighting) {
  if (sighting.native.empty() && sighting.syscall < 0) return;
  ++row.native_votes;
  std::vector<NativeFrame>& chosen = row.example.native;
  const std::vector<NativeFrame>& seen = sighting.native;
  std::vector<int64_t>& leads = row.native_leads;
  const auto agrees_on = [&](size_t level) {
    if (level == 0) return sighting.syscall == row.example.syscall;
    return level <= seen.size() &&
           seen[seen.size() - level].function == chosen[chosen.size() - level].function;
  };
  size_t level = 0;
  for (; level < leads.size() && leads[level] > 0; ++level) {
    if (!agrees_on(level)) return static_cast<void>(--leads[level]);
    ++leads[level];
  }
  chosen = seen;
  row.example.syscall = sighting.syscall;
  leads.resize(level);
  leads.resize(seen.size() + 1, 1);
}

// A frame with a small lead may have won by chance, and a stray destructor would change the cause.
// Stacks that were not followed to their end do not line up, so theirs stays as it is.
HolderRow without_stray_frames(HolderRow row) {
  std::vector<NativeFrame>& frames = row.example.native;
  if (frames.empty() || row.native_leads.empty() || frames.back().function == 0) return row;
  const auto is_stray = [&](int64_t lead) { return 3 * lead <= row.native_votes; };
  const auto stray = std::find_if(row.native_leads.begin() + 2, row.native_leads.end(), is_stray);
  frames.erase(frames.begin(), frames.begin() + (row.native_leads.end() - stray));
  return row;
}

// The example also gets the instruction at which most of the samples were.
void vote_on_instruction(HolderRow& row, const Sighting& sighting) {
  if (row.instruction_lead == 0) {
    row.example.sample.instruction = sighting.sample.instruction;
    row.example.columns = sighting.columns;
  }
  row.instruction_lead += sighting.sample.instruction == row.example.sample.instruction ? 1 : -1;
}

}  // namespace

std::string role_of(const std::string& name) {
  std::string role;
  for (size_t i = 0; i < name.size(); ++i) {
    if (!is_digit(name[i])) {
      role += name[i];
    } else if (i == 0 || !is_digit(name[i - 1])) {
      role += 'N';
    }
  }
  return role;
}

void HoldCost::add(const HoldCost& other) {
  caused_ns += other.caused_ns;
  held_ns += other.held_ns;
  contended_ns += other.contended_ns;
  max_hold_ns = std::max(max_hold_ns, other.max_hold_ns);
  holds += other.holds;
}

HolderRow& HolderTotals::row_of(const HoldingThread& holder, const Sighting& sighting) {
  if (rows_.size() >= kMaxRows) make_room();
  const uint8_t kind = sighting.sample.kind == kBlocked ? kBlocked : kRunning;
  const auto signs = static_cast<uint8_t>(sighting.sample.signs & ~kPreempted);
  const std::string role = role_of(holder.name);
  const auto [entry, is_new] =
      rows_.try_emplace({role, sighting.stack ? *sighting.stack : "", kind, signs});
  HolderRow& row = entry->second;
  if (is_new) {
    row.name = holder.name;
    row.example = sighting;
    row.example.sample.kind = kind;
  }
  if (row.name != holder.name) row.name = role;
  if (row.tids.size() < kMaxTids) row.tids.insert(holder.tid);
  return row;
}

// The cheaper half loses its stacks, and keeps its time.
void HolderTotals::make_room() {
  std::vector<int64_t> costs;
  costs.reserve(rows_.size());
  for (const auto& [key, row] : rows_) costs.push_back(row.cost.caused_ns);
  const auto middle = costs.begin() + static_cast<ptrdiff_t>(costs.size() / 2);
  std::nth_element(costs.begin(), middle, costs.end());
  HolderRow& rest = rows_[{"other threads", "", kRunning, 0}];
  rest.name = "other threads";
  for (auto entry = rows_.begin(); entry != rows_.end();) {
    HolderRow& row = entry->second;
    if (&row == &rest || &row == last_row_ || row.cost.caused_ns > *middle) {
      ++entry;
      continue;
    }
    rest.cost.add(row.cost);
    shares_.erase(&row);
    entry = rows_.erase(entry);
  }
}

void HolderTotals::charge(HolderRow& row, const HoldCost& cost) {
  // Python code moves through many stacks in one hold, which may all be under one line.
  const bool is_another_hold = shares_.empty() || (row.example.sample.signs & kMoving) == 0;
  const auto [share, is_new] = shares_.try_emplace(&row, 0);
  share->second += cost.held_ns;
  contended_ns_ += cost.contended_ns;
  row.cost.add({cost.caused_ns, cost.held_ns, cost.contended_ns, share->second,
                is_new && is_another_hold ? 1 : 0});
}

void HolderTotals::sample(HoldingThread& holder, const HoldCost& cost, const Sighting& sighting) {
  HolderRow& row = row_of(holder, sighting);
  if (last_row_ != nullptr && (sighting.sample.signs & kPreempted) == 0) {
    ++last_row_->followed;
    if (last_row_ == &row && last_instruction_ == sighting.sample.instruction) ++row.stayed;
  }
  vote(row, sighting);
  vote_on_instruction(row, sighting);
  charge(row, cost);
  last_row_ = &row;
  last_instruction_ = sighting.sample.instruction;
}

void HolderTotals::add_native_stack(const HoldingThread& holder, const Sighting& sighting) {
  vote(row_of(holder, sighting), sighting);
}

void HolderTotals::interrupt_hold(HoldingThread& holder, const HoldCost& cost) {
  if (last_row_ != nullptr) {
    charge(*last_row_, cost);
  } else if (cost.caused_ns != 0) {
    const HoldCost whole{cost.caused_ns, cost.held_ns, cost.contended_ns, cost.held_ns, 1};
    if (cost.contended_ns >= kBrief) {
      row_of(holder, {}).cost.add(whole);
      return;
    }
    if (holder.unsampled.contended_ns >= kReach) give_up_on_samples(holder);
    holder.unsampled.add(whole);
  }
}

void HolderTotals::end_hold(HoldingThread& holder, const HoldCost& cost) {
  interrupt_hold(holder, cost);
  if (last_row_ == nullptr) return;
  if (contended_ns_ < kBrief) last_row_->cost.add(std::exchange(holder.unsampled, {}));
  shares_.clear();
  last_row_ = nullptr;
  contended_ns_ = 0;
}

void HolderTotals::give_up_on_samples(HoldingThread& holder) {
  if (holder.unsampled.holds != 0) row_of(holder, {}).cost.add(std::exchange(holder.unsampled, {}));
}

std::vector<HolderRow> HolderTotals::take() {
  std::vector<HolderRow> taken;
  for (auto entry = rows_.begin(); entry != rows_.end();) {
    HolderRow& row = entry->second;
    if (row.cost.caused_ns != 0) taken.push_back(without_stray_frames(row));
    row.cost = {};
    entry = shares_.count(&row) != 0 ? std::next(entry) : rows_.erase(entry);
  }
  return taken;
}

}  // namespace gilmon
