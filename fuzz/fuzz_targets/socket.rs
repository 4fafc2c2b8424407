#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferrule_net_socket::fuzz::greetings(bytes);
    ferrule_net_socket::fuzz::messages(bytes);
});
