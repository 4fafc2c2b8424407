// Prints facts about whichever header was included ahead of it, for rust/abi.rs to compare. That
// test writes probes.inc. A type is printed by its mangled name, which spells out a whole
// signature.
#include <cstddef>
#include <iostream>
#include <typeinfo>

#define VALUE(what) std::cout << #what << " = " << +(what) << '\n';
#define TYPE(what) std::cout << #what << ": " << typeid(what).name() << ' ' << sizeof(what) << '\n';
#define FUNCTION(what) std::cout << #what << ": " << typeid(decltype(what)).name() << '\n';
#define FIELD(type, field) VALUE(offsetof(type, field)) VALUE(sizeof(type{}.field))
#define TYPED_FIELD(type, field) FIELD(type, field) TYPE(decltype(type{}.field))
#define BYTES(type, initialiser)                                                                \
  {                                                                                             \
    static type value = initialiser; /* static, so that the padding is zero */                  \
    std::cout << #initialiser << " =";                                                          \
    for (size_t i = 0; i < sizeof value; i++) std::cout << ' ' << +((unsigned char*)&value)[i]; \
    std::cout << '\n';                                                                          \
  }

int main() {
#include "probes.inc"
}
