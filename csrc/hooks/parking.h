// Keeps chosen threads from the GIL, so that an experiment can time the steps without them.
//
// A thread is parked as it asks for the GIL, when it holds neither that nor its mutex. It may own
// one of the program's locks, though, or make what another thread waits for. So it goes on whenever
// a thread is blocked that it may have to wake, and in any case at a deadline.
#pragma once

#include "hooks/block_log.h"

namespace gilmon::parking {

// While this is set, the hooks on locks report each block, which shows who wakes whom, and where.
inline std::atomic<bool> g_is_on{false};
void note_block_began(uint32_t tid);
void note_block_ended(uint32_t fingerprint, uint32_t waker);

// With the GIL held. `start` throws if the interpreter cannot be patched.
void start(const void* address_in_interpreter);
void stop();

// The threads in `idle` rest until they are given work, so their present blocks need nobody.
void hold(const std::vector<uint32_t>& suspects, const std::vector<uint32_t>& idle);
constexpr uint32_t kDeadline = UINT32_MAX;
// Keeps them for so much longer, or lets them go with zero. Returns why one of them has run since
// the last call: the id of the thread that needed it, kDeadline, or zero if none has.
uint32_t renew(int64_t nanoseconds);

// Grows whenever this thread blocks on a lock or a queue, as it does once it has run out of work.
uint32_t rests_of(uint32_t tid);

// For a fork, which takes the program's locks, and which must not copy one that is held for long.
void let_go();

}  // namespace gilmon::parking
