#include "output/writer.h"

namespace gilmon {

int64_t Writer::turn() {
  encoder.scale.update();
  records_.wants_sightings = tally || survey;
  const std::vector<Sighting> sightings = records_.take_sightings();
  with_tallies([&](Tally& each) { each.expect(sightings); });
  g_events.drain(*this);
  encoder.add_queued();
  marks_.clear();
  g_marks.drain(marks_);
  encoder.add(kMarks, marks_);
  blocks_.clear();
  g_blocks.drain(blocks_);
  encoder.add(kBlocks, blocks_);
  // autograd's threads may never take the GIL.
  for (const Block& block : blocks_) {
    if (block.waker == kOnDevice) threads_.know(block.tid);
  }
  add_pauses();
  encoder.dropped =
      g_events.dropped() + g_marks.dropped() + g_blocks.dropped() + g_pauses.dropped();
  encoder.end_turn();
  with_tallies([](Tally& each) { each.end_of_turn(); });
  if (feed) feed->end_of_turn();
  // What a kill can lose.
  return (feed ? 20 : 50) * kMillisecond;
}

void Writer::add_pauses() {
  pauses_.clear();
  g_pauses.drain(pauses_);
  encoder.add(kPauses, pauses_);
  std::set<uint32_t> tids;
  for (const Pause& pause : pauses_) {
    tids.insert({pause.tid, pause.culprit});
    if (tally && pause.is_sighting == 0 && pause.kind != kNoPause) {
      tally->pause(pause.tid, pause.spent_ticks);
    }
  }
  tids.erase(0);
  for (const uint32_t tid : tids) threads_.know(tid);
}

}  // namespace gilmon
