#include "output/record_queue.h"

#include <cstdio>
#include <utility>

namespace gilmon {
namespace {

// Reached only while the disk hangs. What is refused then reads as unknown.
constexpr size_t kMaxBytes = 16 << 20;
constexpr size_t kMaxSightings = 1 << 14;

}  // namespace

void Note::begin(const char* key) {
  json_ += json_.empty() ? "{\"" : ",\"";
  json_ += key;
  json_ += "\":";
}

Note& Note::number(const char* key, int64_t value) {
  begin(key);
  json_ += std::to_string(value);
  return *this;
}

Note& Note::text(const char* key, std::string_view value) {
  begin(key);
  json_ += '"';
  for (const char character : value) {
    if (character == '"' || character == '\\' || static_cast<unsigned char>(character) < ' ') {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\u%04x", character);
      json_ += escape;
    } else {
      json_ += character;
    }
  }
  json_ += '"';
  return *this;
}

Note& Note::numbers(const char* key, const std::vector<uint32_t>& values) {
  begin(key);
  json_ += '[';
  for (size_t i = 0; i < values.size(); ++i) json_ += (i ? "," : "") + std::to_string(values[i]);
  json_ += ']';
  return *this;
}

void RecordQueue::add_lines(std::string_view lines) {
  const std::lock_guard lock(mutex_);
  if (notes_.size() < kMaxBytes) notes_ += lines;
}

void RecordQueue::add_lasting(std::string_view lines) {
  const std::lock_guard lock(mutex_);
  notes_ += lines;
  lasting_ += lines;
}

std::string RecordQueue::lasting() {
  const std::lock_guard lock(mutex_);
  return lasting_;
}

void RecordQueue::add(const Sample& sample) {
  const std::lock_guard lock(mutex_);
  if (samples_.size() * sizeof(Sample) < kMaxBytes) samples_.push_back(sample);
}

void RecordQueue::add_sighting(Sighting sighting) {
  const std::lock_guard lock(mutex_);
  if (sightings_.size() < kMaxSightings) sightings_.push_back(std::move(sighting));
}

std::vector<Sighting> RecordQueue::take_sightings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(sightings_, {});
}

void RecordQueue::take(std::string& notes, std::vector<Sample>& samples) {
  const std::lock_guard lock(mutex_);
  notes.swap(notes_);
  samples.swap(samples_);
}

}  // namespace gilmon
