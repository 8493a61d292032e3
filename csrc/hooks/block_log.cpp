#include "hooks/block_log.h"

namespace gilmon {
namespace {

uint64_t packed(uint32_t fingerprint, uint32_t stack) {
  return uint64_t{fingerprint} << 32 | stack;
}
uint32_t fingerprint_in(uint64_t place) { return static_cast<uint32_t>(place >> 32); }
uint32_t stack_in(uint64_t place) { return static_cast<uint32_t>(place); }

}  // namespace

BlockLog g_blocks;

void BlockLog::reset() {
  ring_.reset();
  wake_for_stacks = false;
  forget_stacks();
}

void BlockLog::clear_after_fork() {
  recording = false;
  ring_.unlock_after_fork();
  for (size_t slot = 0; slot < kSlots; ++slot) {
    if (owners_[slot] != 0) leave(slot, 0);
  }
}

size_t BlockLog::enter(const BlockedThread& thread) {
  for (size_t step = 0; step < kProbes; ++step) {
    const size_t index = probe(thread.tid, step);
    uint32_t nobody = 0;
    if (!owners_[index].compare_exchange_strong(nobody, thread.tid)) continue;
    Slot& slot = slots_[index];
    const uint32_t stack = fresh_stack(thread.fingerprint);
    slot.semaphore.store(thread.semaphore, std::memory_order_release);
    slot.thread_state.store(thread.thread_state, std::memory_order_release);
    slot.place.store(packed(thread.fingerprint, stack), std::memory_order_release);
    slot.since.store(thread.since, std::memory_order_release);
    if (stack == 0 && thread.fingerprint != 0) {
      wants_stacks = true;
      if (wake_for_stacks.exchange(false)) g_events.wait_wakeup.send();
    }
    return index;
  }
  return kNoSlot;
}

uint32_t BlockLog::leave(size_t slot, uint32_t fingerprint) {
  uint32_t stack = 0;
  if (slot != kNoSlot) {
    stack = stack_in(slots_[slot].place);
    slots_[slot].since.store(0, std::memory_order_release);
    owners_[slot].store(0, std::memory_order_release);
  }
  return stack != 0 ? stack : last_known_stack(fingerprint);
}

std::vector<BlockedThread> BlockLog::blocked() const {
  std::vector<BlockedThread> result;
  for (size_t index = 0; index < kSlots; ++index) {
    if (owners_[index] == 0) continue;
    const Slot& slot = slots_[index];
    const uint64_t since = slot.since, place = slot.place;
    const BlockedThread thread{index,          owners_[index],    since,
                               slot.semaphore, slot.thread_state, fingerprint_in(place),
                               stack_in(place)};
    if (since != 0 && still_blocked(thread)) result.push_back(thread);
  }
  return result;
}

bool BlockLog::is_blocked(uint32_t tid) const {
  for (size_t step = 0; step < kProbes; ++step) {
    if (owners_[probe(tid, step)] == tid) return true;
  }
  return false;
}

uint32_t BlockLog::last_known_stack(uint32_t fingerprint) const {
  const uint64_t place = places_[fingerprint % kPlaces];
  return fingerprint_in(place) == fingerprint ? stack_in(place) : 0;
}

uint32_t BlockLog::fresh_stack(uint32_t fingerprint) const {
  return is_fresh_[fingerprint % kPlaces] ? last_known_stack(fingerprint) : 0;
}

void BlockLog::name_stack(const BlockedThread& thread, uint32_t stack) {
  const uint64_t place = packed(thread.fingerprint, stack);
  places_[thread.fingerprint % kPlaces] = place;
  is_fresh_[thread.fingerprint % kPlaces] = true;
  uint64_t unnamed = packed(thread.fingerprint, 0);
  slots_[thread.slot].place.compare_exchange_strong(unnamed, place);
}

void BlockLog::doubt_stacks() {
  for (auto& is_fresh : is_fresh_) is_fresh.store(false, std::memory_order_relaxed);
}

void BlockLog::forget_stacks() {
  for (Place& place : places_) place.store(0, std::memory_order_relaxed);
  for (size_t slot = 0; slot < kSlots; ++slot) {
    if (owners_[slot] != 0) slots_[slot].place &= packed(UINT32_MAX, 0);
  }
  wants_stacks = true;
}

}  // namespace gilmon
