// A lock-free ring for one producer and one consumer.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <vector>

namespace gilmon {

template <typename Record, uint64_t Capacity>
class Ring {
  static_assert((Capacity & (Capacity - 1)) == 0, "positions wrap by masking");

 public:
  static constexpr uint64_t kCapacity = Capacity;

  // Neither side may be using the ring in these two. The address range is never unmapped, so a
  // straggling producer cannot fault.
  void reset() {
    clear();
    if (records_ != nullptr) return;
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    // A huge page would cost a quiet thread 2 MiB, and zeroing it would stall a hook.
    madvise(memory, kBytes, MADV_NOHUGEPAGE);
    records_ = static_cast<Record*>(memory);
  }

  // Empties it and returns its pages.
  void clear() {
    if (head() != 0) madvise(records_, kBytes, MADV_DONTNEED);
    head_.store(0);
    tail_.store(0);
    resident_ = false;
  }

  uint64_t head() const { return head_.load(std::memory_order_acquire); }
  uint64_t tail() const { return tail_.load(std::memory_order_acquire); }
  uint64_t free_space() const { return Capacity - (head() - tail()); }

  // Producer. The caller has made sure of the space.
  void push(const Record& record) {
    const uint64_t position = head_.load(std::memory_order_relaxed);
    records_[position & (Capacity - 1)] = record;
    head_.store(position + 1, std::memory_order_release);
  }

  // Consumer.
  const Record& at(uint64_t position) const { return records_[position & (Capacity - 1)]; }

  void drain(std::vector<Record>& out) {
    const uint64_t end = head();
    for (uint64_t position = tail(); position != end; ++position) out.push_back(at(position));
    consume_until(end);
  }

  void consume_until(uint64_t position) {
    // A slow producer would in time make the whole ring resident, so drop the blocks that it has
    // left behind. A fast one keeps them: it would pay a page fault for each on its next lap.
    const uint64_t from = tail();
    if (position - from < kBlock && position / kBlock != from / kBlock) {
      advise_block(from, MADV_DONTNEED);
      resident_ = false;
    }
    tail_.store(position, std::memory_order_release);
    if (position - from < kBlock || resident_) return;
    // It is spared the faults of its first lap too: the fastest all at once, and others for as far
    // as they will get before the next pass. A block at a time, because the program's own mmap and
    // munmap must wait for each call.
    resident_ = position - from >= Capacity / 8;
    const uint64_t reach = resident_ ? Capacity : 2 * (position - from);
    for (uint64_t ahead = 0; ahead < reach; ahead += kBlock) {
      advise_block(position + ahead, kPopulateWrite);
    }
  }

  // Producers stay this far behind the consumer, so the block being dropped is never in use.
  static constexpr uint64_t kBlock = 65536 / sizeof(Record);
  static_assert(Capacity > kBlock);
  bool has_room_for(uint64_t count) const { return free_space() >= kBlock + count; }

 private:
  static constexpr size_t kBytes = Capacity * sizeof(Record);
  // MADV_POPULATE_WRITE, which older headers lack. Before Linux 5.14 it fails and does no harm.
  static constexpr int kPopulateWrite = 23;

  void advise_block(uint64_t position, int advice) {
    madvise(records_ + (position & (Capacity - kBlock)), kBlock * sizeof(Record), advice);
  }

  Record* records_ = nullptr;
  std::atomic<uint64_t> head_{0};
  alignas(64) std::atomic<uint64_t> tail_{0};
  bool resident_ = false;
};

}  // namespace gilmon
