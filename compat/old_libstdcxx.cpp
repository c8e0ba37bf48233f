// What the wheel's compiler expects of libstdc++, and manylinux_2_28's copy, that of GCC 8, does not have. A static
// libstdc++ will not do, since streams and exceptions pass between this library and torch's.
#include <pthread.h>

#include <condition_variable>
#include <exception>
#include <new>
#include <sstream>

template class std::basic_string<char>;
template class std::basic_stringbuf<char>;
template class std::basic_ostringstream<char>;
template class std::basic_stringstream<char>;

// The old library counts an exception's references only in exception_ptr's constructor and destructor.
extern "C" void old_copy_pointer(void* to, const void* from), old_destroy_pointer(void* pointer);
asm(".symver old_copy_pointer, _ZNSt15__exception_ptr13exception_ptrC1ERKS0_@CXXABI_1.3.3");
asm(".symver old_destroy_pointer, _ZNSt15__exception_ptr13exception_ptrD1Ev@CXXABI_1.3.3");

extern "C" [[noreturn]] void __cxa_call_terminate(void*) noexcept { std::terminate(); }

namespace std {

void ios_base_library_init() {}  // only marks a program that needs the standard streams set up, as torch has done

void __throw_bad_array_new_length() { throw bad_array_new_length(); }

void condition_variable::wait(unique_lock<mutex>& lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}

void __exception_ptr::exception_ptr::_M_addref() noexcept {
  void* copy;
  old_copy_pointer(&copy, this);
}

void __exception_ptr::exception_ptr::_M_release() noexcept {
  old_destroy_pointer(this);
  _M_exception_object = nullptr;
}

}  // namespace std
