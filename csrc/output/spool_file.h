// A spool's file, which stays findable whatever the program does to the folders around it.
//
// After a rename the file is simply written where it now is. After a deletion its descriptor still
// has the data, which is copied to a new folder.
#pragma once

#include <string>

#include "os/descriptor.h"

namespace gilmon {

// What is needed to carry on after the spool's folder has been deleted.
struct Rescue {
  // A folder to use if the first one cannot be made again.
  std::string refuge;
  // The manifest for a new folder. A process that has none only moves into another's.
  std::string manifest;
  // In a child, the process whose recording this is. The child makes no folder while that lives.
  pid_t owner = 0;
};

class SpoolFile {
 public:
  // Throws std::system_error if the file cannot be made.
  SpoolFile(const std::string& path, Rescue rescue);

  // Removes from `bytes` what it has written. Returns zero or an errno. From a failure until the
  // next success there is an empty file PATH.behind, for which even a full disk has room.
  int write(std::string& bytes);
  // The file becomes PATH.old, and the next write begins a new one.
  void retire();
  // Notices a rename or a deletion. Unless it `is_urgent`, the file may yet move again, since the
  // program gets a moment in which to make the folder anew. Returns true if the file had to begin
  // anew, with its data lost.
  bool follow(bool is_urgent);

  const std::string& path() const { return path_; }
  bool is_a_childs() const { return rescue_.owner != 0; }
  // False once the recording that it belongs to has ended.
  bool is_wanted() const;

 private:
  int open_if_closed();
  bool is_lost(bool is_urgent);
  bool first_folder_is_safe_to_make() const;
  bool may_make_folder() const;
  bool move_into(const std::string& folder);
  bool move_home();
  void settle(bool is_urgent);

  const std::string first_folder_;
  std::string name_;
  const Rescue rescue_;
  struct stat first_parent_{};
  std::string path_;
  Descriptor file_;
  bool exists_ = false, is_behind_ = false;
  int64_t looked_ns_ = 0, lost_ns_ = 0;
  // When it moved into the refuge, for as long as it may still move back.
  int64_t fled_ns_ = 0;
};

}  // namespace gilmon
