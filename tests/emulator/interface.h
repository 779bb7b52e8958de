#pragma once

// What an emulated kernel and the emulator know of each other. Kernels include no standard header.
namespace emulator {

struct Dimensions {
  unsigned x;
};

struct Words {
  unsigned at[6];  // NOLINT(modernize-avoid-c-arrays): no standard header
};

struct Box {
  const void* map;
  unsigned x, y, z;
};

enum Queue : unsigned { kStores, kProducts };

// Hopper's asynchronous units: see hopper.h. A rank is that of a block in the cluster.
struct Hopper {
  char* (*dynamic_shared)();
  void (*init_barrier)(void* barrier, unsigned arrivals);
  void (*update_barrier)(unsigned rank, void* barrier, int arrivals, int bytes_due);
  void (*await_barrier)(void* barrier, unsigned parity);
  void (*load_box)(unsigned rank, char* to, Box box, void* barrier);
  void (*store_box)(const char* from, Box box);
  void (*multiply)(const char* instruction, void* sums, unsigned long long a, unsigned long long b,
                   bool accumulates);
  void (*commit)(Queue queue);
  void (*await_groups)(Queue queue, unsigned most_pending);
};

// The emulator, as the running thread sees it.
struct Device {
  Dimensions thread, block;
  // Gives what each lane of the warp has passed, until the call after the next.
  const Words* (*exchange)(Words own);
  void (*sync_block)();
  void (*arrive_at_cluster)();
  void (*wait_for_cluster)();
  void (*let_others_run)();
  // Where a variable of the running block's shared memory is for another block of its cluster.
  void* (*in_block)(unsigned rank, void* variable);
  // Ends the launch with a CUresult.
  void (*fail)(int status, const char* message);
  const Hopper* hopper;
};

// A kernel, as the emulator sees it.
struct Kernel {
  void (*run_thread)(void** arguments);
  Device* device;
  char* shared_begin;
  char* shared_end;
  unsigned most_threads, cluster;
};

inline constexpr int kMisalignedAddress = 716;
inline constexpr int kAssertionFailed = 710;
inline constexpr int kLaunchFailed = 719;

}  // namespace emulator
