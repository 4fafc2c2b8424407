/* NCCL's logger is variadic, which stable Rust can call but not define. */

#include <stdarg.h>
#include <stdio.h>

#define HIDDEN __attribute__((visibility("hidden")))

typedef void (*sink_t)(int level, const char *line);

static _Atomic(sink_t) sink;

HIDDEN void ferrule_net_set_sink(sink_t to) { sink = to; }

HIDDEN void ferrule_net_log(int level, unsigned long flags, const char *file, int line,
                            const char *format, ...) {
  (void)flags, (void)file, (void)line;
  sink_t to = sink;
  if (!to || !format) return;

  char text[2048];
  va_list arguments;
  va_start(arguments, format);
  int length = vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (length >= 0) to(level, text);
}
