// One overload's routes, kept as planning/cache.py keeps them: by exact inputs, and as templates by signature.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "route.h"

namespace gems {

class Cache {
 public:
  Cache() : salt_(new_salt()) {
    const std::lock_guard lock(all().mutex);
    all().caches.insert(this);
  }

  ~Cache() {
    const std::lock_guard lock(all().mutex);
    all().caches.erase(this);
  }

  // Whether `find` has lately left this very call to stock. It takes no lock and reads one line of memory, which
  // most small calls need and no more. Equal hashes could only send another call to stock.
  bool was_left_to_stock(RunningHash digest) const {
    const size_t mark = mark_of(digest);
    return left_to_stock_[mark >> kMarkShift].load(std::memory_order_relaxed) == mark;
  }

  // Null if there is none. Otherwise `registers` holds the numbers that the route refers to.
  C10_NOINLINE std::shared_ptr<const Route> find(const Call& call, Registers& registers) {
    const std::lock_guard lock(mutex_);
    auto route = search(call, registers);
    if (route && route->action == Route::kStock) {
      const size_t mark = mark_of(call.digest);
      left_to_stock_[mark >> kMarkShift].store(mark, std::memory_order_relaxed);
    }
    return route;
  }

  void store(const Call& call, std::shared_ptr<const Route> route, bool is_template) {
    const size_t key = is_template ? call.signature_hash : call.digest.value;
    const c10::IntArrayRef inputs = is_template ? c10::IntArrayRef() : call.inputs;
    const std::lock_guard lock(mutex_);
    Entry* entry = touch(key, call.signature, inputs);
    if (!entry) {
      evict(by_hash_.find(key));
      if (entries_.size() >= kMaxEntries) evict(by_hash_.find(entries_.back().hash));
      entry = &entries_.emplace_front(Entry{key, {call.signature.begin(), call.signature.end()}, inputs.vec(), {}});
      by_hash_.emplace(key, entries_.begin());
    }
    entry->routes.insert(entry->routes.begin(), std::move(route));
    if (entry->routes.size() > kMaxTemplates) entry->routes.pop_back();
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    salt_.store(new_salt(), std::memory_order_relaxed);
    by_hash_.clear();
    entries_.clear();
  }

  size_t size() {
    const std::lock_guard lock(mutex_);
    return entries_.size();
  }

 private:
  static constexpr size_t kMaxEntries = 4096, kMaxTemplates = 32, kMarkShift = 64 - 15;

  struct Entry {
    size_t hash;
    std::vector<int64_t> signature, inputs;            // No inputs for templates.
    std::vector<std::shared_ptr<const Route>> routes;  // The one used last comes first.
  };
  using Index = std::unordered_map<size_t, std::list<Entry>::iterator>;

  struct All {
    std::mutex mutex;
    std::unordered_set<Cache*> caches;
  };

  // A fork waits for every cache, so that no child inherits one locked.
  static All& all() {
    static const auto lock = [] {
      all().mutex.lock();
      for (Cache* cache : all().caches) cache->mutex_.lock();
    };
    static const auto unlock = [] {
      for (Cache* cache : all().caches) cache->mutex_.unlock();
      all().mutex.unlock();
    };
    static All* const every = (pthread_atfork(lock, unlock, unlock), new All);
    return *every;
  }

  static size_t new_salt() {
    static std::atomic<int64_t> count;
    return hash_of({++count});
  }

  size_t mark_of(RunningHash digest) const { return (digest.value ^ salt_.load(std::memory_order_relaxed)) | 1; }

  std::shared_ptr<const Route> search(const Call& call, Registers& registers) {
    if (Entry* entry = touch(call.digest.value, call.signature, call.inputs)) return entry->routes.front();
    Entry* entry = touch(call.signature_hash, call.signature, {});
    if (!entry) return nullptr;
    auto& routes = entry->routes;
    for (auto route = routes.begin(); route != routes.end(); ++route) {
      if ((*route)->program.evaluate(call.inputs.data(), registers)) {
        std::rotate(routes.begin(), route, route + 1);
        return routes.front();
      }
    }
    return nullptr;
  }

  // The entry, now the one used last; null if there is none.
  Entry* touch(size_t key, c10::IntArrayRef signature, c10::IntArrayRef inputs) {
    const auto found = by_hash_.find(key);
    if (found == by_hash_.end()) return nullptr;
    Entry& entry = *found->second;
    if (!signature.equals(entry.signature) || !inputs.equals(entry.inputs)) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &entry;
  }

  void evict(Index::iterator found) {
    if (found == by_hash_.end()) return;
    entries_.erase(found->second);
    by_hash_.erase(found);
  }

  // All caches share the marks, so that a busy overload has room. A new salt disowns those of one cache.
  static inline std::array<std::atomic<size_t>, size_t{1} << (64 - kMarkShift)> left_to_stock_{};
  std::atomic<size_t> salt_;
  std::mutex mutex_;
  std::list<Entry> entries_;  // The one used last comes first.
  Index by_hash_;
};

}  // namespace gems
