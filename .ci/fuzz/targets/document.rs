//! Both documents, and Recipes.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| drop(parsers::spec::parse(text)));
