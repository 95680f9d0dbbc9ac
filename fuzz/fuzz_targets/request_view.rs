#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| warmlane::fuzzing::request_view(bytes));
