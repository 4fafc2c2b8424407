#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferrule_transport::fuzz::frames(bytes);
});
