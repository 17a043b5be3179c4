// Starts a Cortex-M7 with no operating system, and speaks to the emulator by semihosting.
#include <stdint.h>

extern uint32_t data_in_flash[], data_start[], data_end[], bss_end[], stack_top[];
int main(void);

#define REGISTER(address) (*(volatile uint32_t *)(address))
enum { WRITE = 0x04, EXIT = 0x18, SUCCESS = 0x20026, FAILURE = 0x20023, PAINT = 0x5a17c3e9 };

static void ask_host(uint32_t request, const void *argument) {
  register uint32_t r0 __asm__("r0") = request;
  register const void *r1 __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1) : "memory");
}

void say(const char *text) { ask_host(WRITE, text); }
static void fault(void) { say("fault\n"), ask_host(EXIT, (void *)FAILURE); }

static void say_stack(uint32_t bytes) {
  char text[] = "stack 0000000\n";
  for (int k = 12; bytes; bytes /= 10) text[k--] += bytes % 10;
  say(text);
}

void reset(void) {
  REGISTER(0xe000ed88) |= 0xf << 20;  // the floating-point unit
  // The emulated flash can be written, so the memory protection unit forbids that in its 4 MB.
  REGISTER(0xe000ed9c) = 1 << 4, REGISTER(0xe000eda0) = 6 << 24 | 1 << 17 | 21 << 1 | 1, REGISTER(0xe000ed94) = 5;
  __asm__ volatile("dsb; isb" ::: "memory");

  volatile uint32_t *word = data_start, *stack;
  __asm__("mov %0, sp" : "=r"(stack));
  for (const uint32_t *from = data_in_flash; word < data_end;) *word++ = *from++;
  while (word < bss_end) *word++ = 0;
  while (word < stack) *word++ = PAINT;
  const int failed = main();
  for (word = bss_end; *word == PAINT;) ++word;
  say_stack(4 * (stack_top - word));
  ask_host(EXIT, (void *)(failed ? FAILURE : SUCCESS));
}

__attribute__((used, section(".vectors"))) static const struct { uint32_t *stack; void (*handlers[3])(void); } vectors = {
    stack_top, {reset, fault, fault}};
