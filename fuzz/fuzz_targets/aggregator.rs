#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferrule_net_sharp::fuzz::stranger(bytes);
    ferrule_net_sharp::fuzz::pieces(bytes);
    ferrule_net_sharp::fuzz::answers(bytes);
});
