#include "tests/support/fake_gpu/emulator.h"

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

// Saves the caller's registers on its stack, stores that stack's pointer, and goes on with another.
// swapcontext would make a system call each time.
extern "C" void TesseraSwitchFiber(void** from, void* to);
asm(R"(
  .text
  .type TesseraSwitchFiber, @function
TesseraSwitchFiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");

namespace tessera::gpu::emulated {

thread_local constinit Index threadIdx{}, blockIdx{}, blockDim{},
    gridDim{};  // NOLINT(*-naming,*-isolate-*)

namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackWords =
    (1 << 13) + 8;  // The odd size keeps stacks off each other's cache sets.

enum class State : uint8_t { kRunning, kAtBarrier, kEnded };

struct Fiber {
  void* stack;
  State state;
};

struct Block {
  std::unique_ptr<void*[]> stacks{new void*[kStackWords * kMaxThreads]};
  std::array<Fiber, kMaxThreads> fibers{};
  void* scheduler = nullptr;
  const std::function<void()>* thread = nullptr;
  const char* fault = nullptr;
  // Lanes read one while they write the other.
  std::array<std::array<Words, kLanes>, 2> exchanged{};
  int round = 0;
};

thread_local constinit Block* block = nullptr;

void Yield(State state) {
  Fiber& own = block->fibers[threadIdx.x];
  own.state = state;
  TesseraSwitchFiber(&own.stack, block->scheduler);
}

void Enter() {
  (*block->thread)();
  Yield(State::kEnded);
}

// Until all of its lanes have ended or wait at the block's barrier. Returns whether any does.
bool RunWarp(unsigned first) {
  bool waits = false;
  for (unsigned exchanging = kLanes; exchanging > 0; block->round ^= 1) {
    exchanging = 0;
    for (unsigned thread = first; thread < first + kLanes; ++thread) {
      const Fiber& fiber = block->fibers[thread];
      if (fiber.state == State::kEnded) continue;
      threadIdx.x = thread;
      TesseraSwitchFiber(&block->scheduler, fiber.stack);
      exchanging += fiber.state == State::kRunning ? 1 : 0;
      waits |= fiber.state == State::kAtBarrier;
    }
    if (exchanging % kLanes != 0) block->fault = "a warp instruction in only some lanes";
    if (block->fault != nullptr)
      throw std::runtime_error(std::string("A kernel made ") + block->fault);
  }
  return waits;
}

void RunBlock() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    // Six registers, where to go, and the slot of a return address.
    void** const top = &block->stacks[(thread + 1) * kStackWords - 8];
    top[6] = reinterpret_cast<void*>(&Enter);
    block->fibers[thread] = {static_cast<void*>(top), State::kRunning};
  }
  for (bool waits = true; waits;) {
    waits = false;
    for (unsigned first = 0; first < blockDim.x; first += kLanes) waits |= RunWarp(first);
  }
}

// Element k of a row of 8 x 8 blocks, of which each lane holds two elements in its words from
// `first`.
float ElementOf(const std::array<Words, kLanes>& all, unsigned first, unsigned row, unsigned k) {
  return __uint_as_float(all[row * 4 + k % 8 / 2][first + k / 8] >> k % 2 * 16 << 16);
}

}  // namespace

void RunGrid(dim3 blocks, int threads, const std::function<void()>& thread) {
  if (blocks.x == 0 || blocks.y == 0 || blocks.y > 65535 || threads % kLanes != 0 ||
      std::cmp_greater(threads, kMaxThreads)) {
    throw std::runtime_error("A kernel did not start: invalid configuration");
  }
  thread_local Block own;
  block = &own;
  own.thread = &thread;
  own.fault = nullptr;
  gridDim = {blocks.x, blocks.y};
  blockDim = {static_cast<unsigned>(threads), 1};
  for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) RunBlock();
  }
}

void Fault(const char* what) {
  block->fault = what;
  Yield(State::kEnded);
}

void __syncthreads() { Yield(State::kAtBarrier); }  // NOLINT(*-reserved-identifier,*-naming)

const std::array<Words, kLanes>& FromAllLanes(const Words& own) {
  std::array<Words, kLanes>& all = block->exchanged[block->round];
  all[threadIdx.x % kLanes] = own;
  Yield(State::kRunning);
  return all;
}

uint32_t TransposeBlock(uint32_t pair) {
  const auto& all = FromAllLanes({pair});
  const unsigned row = threadIdx.x % kLanes / 4;
  const unsigned column = threadIdx.x % 4 * 2;
  return __float_as_uint(ElementOf(all, 0, column, row)) >> 16 |
         __float_as_uint(ElementOf(all, 0, column + 1, row));
}

void Mma(float* top, float* bottom, const uint32_t* a_top, const uint32_t* a_bottom,
         const uint32_t* b) {
  const auto& all = FromAllLanes({a_top[0], a_top[1], a_bottom[0], a_bottom[1], b[0], b[1]});
  const unsigned row = threadIdx.x % kLanes / 4;
  for (unsigned c = 0; c < 2; ++c) {
    for (unsigned k = 0; k < 16; ++k) {
      const float right = ElementOf(all, 4, threadIdx.x % 4 * 2 + c, k);
      top[c] += ElementOf(all, 0, row, k) * right;
      bottom[c] += ElementOf(all, 2, row, k) * right;
    }
  }
}

}  // namespace tessera::gpu::emulated
