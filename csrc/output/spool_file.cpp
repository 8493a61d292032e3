#include "output/spool_file.h"

#include <dirent.h>

#include <climits>
#include <cstdio>
#include <system_error>

#include "os/procfs.h"
#include "worker.h"

namespace gilmon {
namespace {

constexpr int kFlags = O_RDWR | O_APPEND | O_CLOEXEC;
constexpr int64_t kTimeToRemake = kSecond;
// A child waits so long for its parent to make a new folder.
constexpr int64_t kTimeToFollow = 5 * kSecond;

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

int write_all(int descriptor, std::string& bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EIO;
    bytes.erase(0, static_cast<size_t>(count));
  }
  return 0;
}

bool copy_contents(int from, int to) {
  constexpr size_t kPiece = 1 << 20;
  for (off_t done = 0;;) {
    std::string piece(kPiece, '\0');
    const ssize_t count = pread(from, piece.data(), kPiece, done);
    if (count <= 0) return count == 0;
    piece.resize(static_cast<size_t>(count));
    done += count;
    if (write_all(to, piece) != 0) return false;
  }
}

int entries_in(const std::string& folder) {
  DIR* listing = opendir(folder.c_str());
  if (listing == nullptr) return 0;
  int count = 0;
  while (const dirent* entry = readdir(listing)) count += entry->d_name[0] != '.' ? 1 : 0;
  closedir(listing);
  return count;
}

// Anyone can make a folder, or a link, of a known name in /tmp.
bool is_our_folder(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid();
}

}  // namespace

SpoolFile::SpoolFile(const std::string& path, Rescue rescue)
    : first_folder_(parent_of(path)),
      name_(path.substr(path.rfind('/'))),
      rescue_(std::move(rescue)),
      path_(path) {
  stat(parent_of(first_folder_).c_str(), &first_parent_);
  if (const int error = open_if_closed()) {
    throw std::system_error(error, std::generic_category(), path_);
  }
}

int SpoolFile::open_if_closed() {
  if (file_.get() >= 0) return 0;
  const int number = open(path_.c_str(), kFlags | (exists_ ? 0 : O_CREAT | O_EXCL), 0600);
  if (number < 0) return errno;
  file_.reset(number);
  exists_ = true;
  return 0;
}

int SpoolFile::write(std::string& bytes) {
  int error = open_if_closed();
  if (error == 0) error = write_all(file_.get(), bytes);
  if (is_behind_ != (error != 0)) {
    is_behind_ = error != 0;
    const std::string mark = path_ + ".behind";
    is_behind_ ? mknod(mark.c_str(), S_IFREG | 0600, 0) : unlink(mark.c_str());
  }
  return error;
}

void SpoolFile::retire() {
  if (std::rename(path_.c_str(), (path_ + ".old").c_str()) != 0) unlink(path_.c_str());
  // Closing it first frees a descriptor for the new file, even if the program has none to spare.
  file_.reset();
  exists_ = false;
}

bool SpoolFile::is_lost(bool is_urgent) {
  char link[PATH_MAX];
  const std::string descriptor = "/proc/self/fd/" + std::to_string(file_.get());
  if (const ssize_t size = readlink(descriptor.c_str(), link, sizeof link); size > 0) {
    const std::string now(link, static_cast<size_t>(size));
    path_ = parent_of(now) + name_;
    if (now != path_) return true;  // The kernel has added " (deleted)", or NFS has renamed it.
  }
  // Only the file server knows what another host has done. It is seldom asked, because every
  // process of a large job asks it.
  const int64_t now = monotonic_ns();
  if (!is_urgent && lost_ns_ == 0 && now - looked_ns_ < kSecond) return false;
  looked_ns_ = now;
  const std::string needed = exists_ ? path_ : parent_of(path_);
  return access(needed.c_str(), F_OK) != 0 && (errno == ENOENT || errno == ESTALE);
}

// The program may be half way through deleting the folder around ours, and a new entry would make
// that fail. If it has replaced that folder with another, it has finished.
bool SpoolFile::first_folder_is_safe_to_make() const {
  struct stat parent{};
  return stat(parent_of(first_folder_).c_str(), &parent) == 0 &&
         (parent.st_ino != first_parent_.st_ino || parent.st_dev != first_parent_.st_dev);
}

bool SpoolFile::may_make_folder() const {
  return !rescue_.manifest.empty() && (!is_a_childs() || has_ended(rescue_.owner));
}

bool SpoolFile::move_into(const std::string& folder) {
  if (may_make_folder() && mkdir(folder.c_str(), 0700) == 0) {
    name_ = "/main.gil";  // A daemon takes the place of the parent whose file has gone.
    Descriptor manifest;
    manifest.reset(open((folder + "/manifest").c_str(), kFlags | O_CREAT, 0600));
    std::string text = rescue_.manifest;
    write_all(manifest.get(), text);
  }
  if (!is_our_folder(folder)) return false;
  const std::string path = folder + name_;
  const int number = open(path.c_str(), kFlags | O_CREAT | O_TRUNC, 0600);
  if (number < 0) return false;
  if (file_.get() >= 0 && !copy_contents(file_.get(), number)) {
    close(number);
    unlink(path.c_str());
    return false;
  }
  file_.reset(number);
  exists_ = true;
  is_behind_ = false;
  path_ = path;
  return true;
}

bool SpoolFile::move_home() {
  if (!first_folder_is_safe_to_make() || !move_into(first_folder_)) return false;
  stat(parent_of(first_folder_).c_str(), &first_parent_);
  return true;
}

// It fled at once, in case of a kill. But beside the trace is where the user will look for it.
void SpoolFile::settle(bool is_urgent) {
  const std::string file = path_, manifest = rescue_.refuge + "/manifest";
  const bool is_alone = entries_in(rescue_.refuge) == 2;
  if (is_alone && move_home()) {
    unlink(file.c_str());
    unlink(manifest.c_str());
    rmdir(rescue_.refuge.c_str());
  } else if (is_urgent || monotonic_ns() - fled_ns_ >= kTimeToRemake) {
    print_to_stderr("gilmon: " + first_folder_ + " was deleted, so the recording goes on in " +
                    rescue_.refuge + ".\n");
  } else {
    return;
  }
  fled_ns_ = 0;
}

bool SpoolFile::follow(bool is_urgent) {
  bool has_lost_data = false;
  if (!is_lost(is_urgent)) {
    lost_ns_ = 0;
  } else if (is_wanted()) {
    if (lost_ns_ == 0) lost_ns_ = monotonic_ns();
    const bool has_data = file_.get() >= 0 || !exists_, leads = may_make_folder();
    const bool may_flee = leads || is_urgent || monotonic_ns() - lost_ns_ >= kTimeToRemake;
    if (!move_home()) {
      if (!may_flee || !move_into(rescue_.refuge)) return false;
      if (leads) fled_ns_ = monotonic_ns();
    }
    lost_ns_ = 0;
    has_lost_data = !has_data;
  }
  if (fled_ns_ != 0) settle(is_urgent);
  return has_lost_data;
}

bool SpoolFile::is_wanted() const {
  // gilmon/spool/folder.py gives a folder one of these endings when its recording is over.
  const std::string folder = parent_of(path_);
  if (ends_with(folder, "-kept") || ends_with(folder, ".removing")) return false;
  return !is_a_childs() || lost_ns_ == 0 || monotonic_ns() - lost_ns_ < kTimeToFollow;
}

}  // namespace gilmon
