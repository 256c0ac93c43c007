#include "segment.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <climits>
#include <filesystem>
#include <thread>

#include "dtrain/common/random_hex.hpp"

namespace dtrain::engine {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kLine = 128;
// A short spin saves a wake-up when the peer has a core of its own. Spinning for long, or yielding, loses
// whole time slices to whatever else wants this one.
constexpr std::chrono::microseconds kSpinningTime{100};
constexpr timespec kNap{.tv_nsec = 2'000'000};

/// Whether the thread that held the robust mutex has died or let go.
bool abandoned(pthread_mutex_t& mutex) {
  const int status = ::pthread_mutex_trylock(&mutex);
  if (status == EOWNERDEAD) ::pthread_mutex_consistent(&mutex);
  if (status == EOWNERDEAD || status == 0) ::pthread_mutex_unlock(&mutex);
  return status != EBUSY;
}

UniqueFd create_file(size_t size) {
  UniqueFd file(::memfd_create(("dtrain-" + random_hex(16)).c_str(), MFD_CLOEXEC));
  if (file && ::ftruncate(file.get(), static_cast<off_t>(size)) != 0) file.reset();
  return file;
}

// In another pid namespace the path would lead to a stranger's file, which the random name tells apart.
UniqueFd open_file(const std::string& address) {
  const std::string path = address.substr(0, address.find(' '));
  std::error_code ignored;
  if (fmt::format("{} {}", path, std::filesystem::read_symlink(path, ignored).native()) != address) return {};
  return UniqueFd(::open(path.c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace

struct alignas(kLine) Segment::Header {
  std::atomic<uint32_t> arrivals;  ///< Over all barriers. A futex.
  std::atomic<uint32_t> sleepers;
};

struct alignas(kLine) Segment::MemberState {
  pthread_mutex_t presence;  ///< Held by the member; the kernel releases it at its death.
  std::atomic<uint32_t> reached;
  std::array<uint64_t, 2> purposes;
};

size_t Segment::size_for(size_t members) { return kLine + members * (kLine + 2 * kSlotBytes); }

Segment::Header& Segment::header() const { return *reinterpret_cast<Header*>(base_); }

Segment::MemberState& Segment::member_state(size_t member) const {
  static_assert(sizeof(Header) == kLine && sizeof(MemberState) == kLine);
  return *reinterpret_cast<MemberState*>(base_ + kLine * (1 + member));
}

char* Segment::slot(size_t member, uint32_t round) const {
  return base_ + kLine * (1 + members_.size()) + kSlotBytes * (2 * member + round % 2);
}

std::unique_ptr<Segment> Segment::open(const std::string& address, std::vector<int> members, int index) {
  const size_t size = size_for(members.size());
  UniqueFd file = index == 0 ? create_file(size) : open_file(address);
  void* base = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (base == MAP_FAILED) return nullptr;
  return std::unique_ptr<Segment>(
      new Segment(std::move(file), static_cast<char*>(base), std::move(members), index));
}

Segment::Segment(UniqueFd file, char* base, std::vector<int> members, int index)
    : file_(std::move(file)), base_(base), members_(std::move(members)), index_(index) {
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(&member_state(index_).presence, &attributes);
  ::pthread_mutex_lock(&member_state(index_).presence);
}

Segment::~Segment() {
  ::pthread_mutex_unlock(&member_state(index_).presence);
  ::munmap(base_, size_for(members_.size()));
}

std::string Segment::address() const {
  const std::string path = fmt::format("/proc/{}/fd/{}", ::getpid(), file_.get());
  std::error_code ignored;
  return fmt::format("{} {}", path, std::filesystem::read_symlink(path, ignored).native());
}

void Segment::barrier(uint64_t purpose, std::chrono::milliseconds timeout, const Watch& watch) {
  ++passed_;
  member_state(index_).purposes[passed_ % 2] = purpose;
  const auto everyone = static_cast<uint32_t>(passed_ * members_.size());
  const bool last = header().arrivals.fetch_add(1) + 1 == everyone;
  if (last && header().sleepers > 0) ::syscall(SYS_futex, &header().arrivals, FUTEX_WAKE, INT_MAX);
  // After the count, so that a death between the two is still noticed.
  member_state(index_).reached = passed_;
  if (!last) await(everyone, timeout, watch);
  for (size_t member = 0; member < members_.size(); ++member) {
    if (member_state(member).purposes[passed_ % 2] != purpose) {
      throw PeerError(channel::Failure::kMismatch, members_[member],
                      "ranks {} and {} are in different collectives", members_[index_], members_[member]);
    }
  }
}

void Segment::await(uint32_t arrivals, std::chrono::milliseconds timeout, const Watch& watch) const {
  static const size_t kCores = std::thread::hardware_concurrency();
  const bool spins = members_.size() <= kCores;
  const auto start = Clock::now();
  const auto missing = [&](uint32_t seen) { return static_cast<int32_t>(arrivals - seen) > 0; };
  for (uint32_t seen = 0; missing(seen = header().arrivals);) {
    if (spins && Clock::now() - start < kSpinningTime) continue;
    ++header().sleepers;
    ::syscall(SYS_futex, &header().arrivals, FUTEX_WAIT, seen, &kNap);
    --header().sleepers;
    if (!missing(header().arrivals)) return;
    watch.check();
    check_latecomers(Clock::now() - start > timeout, timeout);
  }
}

void Segment::check_latecomers(bool overdue, std::chrono::milliseconds timeout) const {
  for (size_t member = 0; member < members_.size(); ++member) {
    // One that was halted between being counted and saying so is two barriers behind.
    const auto late = [&] { return static_cast<int32_t>(passed_ - member_state(member).reached) > 0; };
    if (late() && abandoned(member_state(member).presence) && late()) {
      throw GroupBroken(channel::Failure::kLostPeer, members_[member],
                        "rank {} lost its connection to rank {}", members_[index_], members_[member]);
    }
    if (late() && overdue) {
      throw GroupBroken(channel::Failure::kTimedOut, members_[member],
                        "rank {} timed out waiting for rank {} after {:g} s", members_[index_],
                        members_[member], std::chrono::duration<double>(timeout).count());
    }
  }
}

}  // namespace dtrain::engine
