// Stands in for the C library's header, so that a failed assertion ends the operator and not the process.
#undef assert
#ifdef NDEBUG
#define assert(condition) ((void)0)
#else
namespace localneuron {
[[noreturn]] void fail(const char* format, ...);
}
#define assert(...) \
    ((__VA_ARGS__) ? (void)0 : ::localneuron::fail("%s:%d: Assertion `%s' failed", __FILE__, __LINE__, #__VA_ARGS__))
#endif
