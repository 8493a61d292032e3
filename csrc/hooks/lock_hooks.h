// Turns the interpreter's calls on the semaphores under its locks into blocks: who was blocked, and
// who woke it. With the GIL off, some of those calls and its spins become pauses instead.
#pragma once

#include "hooks/block_log.h"
#include "hooks/gil_hooks.h"

namespace gilmon {

// Of the three calls that wait, a build imports one or two. Recording is `g_blocks.recording`.
void install_lock_hooks(const Interpreter& interpreter);

// When it returns, no hook is reading frames. Threads that are blocked return through the hooks
// later, which touch only memory that is never freed.
void remove_lock_hooks();

// Whether the hooks are in, and tell pauses from blocks.
bool follows_pauses();
void stop_following_pauses();

void reset_lock_hooks_after_fork();

// For a thread that is about to block on something other than a lock.
void fingerprint_own_frames(BlockedThread& thread);

}  // namespace gilmon
