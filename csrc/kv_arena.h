// Bookkeeping for the KV caches in one arena of token rows. The memory itself is torch's.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace lown {

// Hands out ranges of rows, and tracks when each row was written. Misuse throws
// std::invalid_argument and changes nothing. A null `stop` means the view's end.
class KVArena {
 public:
  using Stop = std::optional<int64_t>;

  explicit KVArena(int64_t capacity);

  bool can_allocate(int64_t full_length, int64_t text_length) const;
  int64_t allocate(int64_t full_length, int64_t text_length);
  void release(int64_t handle);
  int64_t free_tokens() const;

  // Adds free rows at the end.
  void grow(int64_t capacity);
  // Returns the live handles, in the order of their rows.
  std::vector<int64_t> handles() const;
  // Moves a request to the start of the free range just before it, if there is one.
  void slide_down(int64_t handle);

  // Returns the view's first row in the arena, and its length.
  std::pair<int64_t, int64_t> span(int64_t handle, const std::string& view);

  void mark_written(int64_t handle, const std::string& view, int64_t start, Stop stop);
  void invalidate(int64_t handle, const std::string& view, int64_t start, Stop stop);
  // Returns how many writes ago the oldest of these rows was written, or null if one never was.
  std::optional<int64_t> age(int64_t handle, const std::string& view, int64_t start, Stop stop);
  bool needs_refresh(int64_t handle, const std::string& view, int64_t interval, int64_t start,
                     Stop stop);

 private:
  struct View {
    int64_t offset;
    std::vector<int64_t> written_at;  // for each row, the number of its last write, or 0
    int64_t writes = 0;
  };
  // A request's two views, which lie end to end.
  struct Slot {
    View full, text;
    int64_t length() const { return full.written_at.size() + text.written_at.size(); }
  };
  using Ranges = std::map<int64_t, int64_t>;
  using Rows = std::pair<std::vector<int64_t>::iterator, std::vector<int64_t>::iterator>;

  Ranges::const_iterator best_fit(int64_t full_length, int64_t text_length) const;
  void add_free_range(int64_t offset, int64_t length);
  Slot& find_slot(int64_t handle);
  View& find_view(int64_t handle, const std::string& view);
  static Rows rows(View& view, int64_t start, Stop stop);

  int64_t capacity_;
  Ranges free_;  // from each free range's offset to its length; no two touch
  std::unordered_map<int64_t, Slot> slots_;
  int64_t next_handle_ = 0;  // never reused, so a stale handle cannot reach another request
};

}  // namespace lown
