#include "output/writer.h"

namespace gilmon {

int64_t Writer::turn() {
  encoder.scale.update();
  g_events.drain(*this);
  encoder.add_queued();
  marks_.clear();
  g_marks.drain(marks_);
  encoder.add(kMarks, marks_);
  blocks_.clear();
  g_blocks.drain(blocks_);
  encoder.add(kBlocks, blocks_);
  encoder.dropped = g_events.dropped() + g_marks.dropped() + g_blocks.dropped();
  encoder.end_turn();
  if (feed) feed->end_of_turn();
  // What a kill can lose.
  return (feed ? 20 : 50) * kMillisecond;
}

}  // namespace gilmon
