#include "kv_arena.h"

#include <algorithm>
#include <stdexcept>

namespace lown {

using std::invalid_argument;
using std::to_string;

KVArena::KVArena(int64_t capacity) : capacity_(capacity) {
  if (capacity < 1) throw invalid_argument("capacity_tokens must be at least 1");
  free_[0] = capacity;
}

KVArena::Ranges::const_iterator KVArena::best_fit(int64_t full_length, int64_t text_length) const {
  if (full_length < 1) throw invalid_argument("full_length must be at least 1");
  if (text_length < 0) throw invalid_argument("text_length must not be negative");
  auto best = free_.end();
  for (auto range = free_.begin(); range != free_.end(); ++range) {
    const bool fits = range->second - full_length >= text_length;  // a sum could overflow
    if (fits && (best == free_.end() || range->second < best->second)) best = range;
  }
  return best;
}

bool KVArena::can_allocate(int64_t full_length, int64_t text_length) const {
  return best_fit(full_length, text_length) != free_.end();
}

int64_t KVArena::allocate(int64_t full_length, int64_t text_length) {
  const auto range = best_fit(full_length, text_length);
  if (range == free_.end()) {
    throw invalid_argument("the KV arena has no free range of " + to_string(full_length) + " + " +
                           to_string(text_length) + " tokens (" + to_string(free_tokens()) +
                           " are free in all): release a request or raise capacity_tokens");
  }
  const auto [offset, available] = *range;
  const int64_t used = full_length + text_length;
  slots_[next_handle_] = {{offset, std::vector<int64_t>(full_length)},
                          {offset + full_length, std::vector<int64_t>(text_length)}};
  free_.erase(range);
  if (available > used) free_[offset + used] = available - used;
  return next_handle_++;
}

void KVArena::release(int64_t handle) {
  const Slot& slot = find_slot(handle);
  add_free_range(slot.full.offset, slot.length());
  slots_.erase(handle);
}

void KVArena::grow(int64_t capacity) {
  if (capacity <= capacity_) {
    throw invalid_argument("capacity_tokens must be more than the present " + to_string(capacity_));
  }
  add_free_range(capacity_, capacity - capacity_);
  capacity_ = capacity;
}

std::vector<int64_t> KVArena::handles() const {
  std::map<int64_t, int64_t> by_offset;
  for (const auto& [handle, slot] : slots_) by_offset[slot.full.offset] = handle;
  std::vector<int64_t> ordered;
  for (const auto& [offset, handle] : by_offset) ordered.push_back(handle);
  return ordered;
}

void KVArena::slide_down(int64_t handle) {
  Slot& slot = find_slot(handle);
  const auto after = free_.lower_bound(slot.full.offset);
  if (after == free_.begin()) return;
  const auto before = std::prev(after);
  const auto [offset, gap] = *before;
  if (offset + gap != slot.full.offset) return;
  free_.erase(before);
  slot.full.offset -= gap;
  slot.text.offset -= gap;
  add_free_range(offset + slot.length(), gap);
}

// Joins the new range to any free range that it touches.
void KVArena::add_free_range(int64_t offset, int64_t length) {
  const auto freed = free_.emplace(offset, length).first;
  const auto join_next = [&](Ranges::iterator range) {
    const auto next = std::next(range);
    if (next == free_.end() || range->first + range->second != next->first) return;
    range->second += next->second;
    free_.erase(next);
  };
  join_next(freed);
  if (freed != free_.begin()) join_next(std::prev(freed));
}

int64_t KVArena::free_tokens() const {
  int64_t total = 0;
  for (const auto& range : free_) total += range.second;
  return total;
}

std::pair<int64_t, int64_t> KVArena::span(int64_t handle, const std::string& view) {
  const View& found = find_view(handle, view);
  return {found.offset, found.written_at.size()};
}

void KVArena::mark_written(int64_t handle, const std::string& view, int64_t start, Stop stop) {
  View& found = find_view(handle, view);
  const auto [first, last] = rows(found, start, stop);
  std::fill(first, last, ++found.writes);
}

void KVArena::invalidate(int64_t handle, const std::string& view, int64_t start, Stop stop) {
  const auto [first, last] = rows(find_view(handle, view), start, stop);
  std::fill(first, last, 0);
}

std::optional<int64_t> KVArena::age(int64_t handle, const std::string& view, int64_t start,
                                    Stop stop) {
  View& found = find_view(handle, view);
  const auto [first, last] = rows(found, start, stop);
  if (first == last) return 0;
  const int64_t oldest = *std::min_element(first, last);
  if (oldest == 0) return std::nullopt;
  return found.writes - oldest;
}

bool KVArena::needs_refresh(int64_t handle, const std::string& view, int64_t interval,
                            int64_t start, Stop stop) {
  if (interval < 1) throw invalid_argument("interval must be at least 1");
  const auto writes_ago = age(handle, view, start, stop);
  return !writes_ago || *writes_ago + 1 >= interval;
}

KVArena::Slot& KVArena::find_slot(int64_t handle) {
  const auto found = slots_.find(handle);
  if (found == slots_.end()) {
    throw invalid_argument("handle " + to_string(handle) + " was released or never allocated");
  }
  return found->second;
}

KVArena::View& KVArena::find_view(int64_t handle, const std::string& view) {
  Slot& slot = find_slot(handle);
  if (view == "full") return slot.full;
  if (view == "text") return slot.text;
  throw invalid_argument("view must be 'full' or 'text', not '" + view + "'");
}

KVArena::Rows KVArena::rows(View& view, int64_t start, Stop stop) {
  const int64_t length = view.written_at.size(), end = stop.value_or(length);
  if (start < 0 || start > end || end > length) {
    throw invalid_argument("start and stop give rows [" + to_string(start) + ", " + to_string(end) +
                           "), outside a view of " + to_string(length) + " tokens");
  }
  return {view.written_at.begin() + start, view.written_at.begin() + end};
}

}  // namespace lown
