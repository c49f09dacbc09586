LAB = tests/lab/lab
# End-to-end tests mostly wait, so more of them run at once than there are cores.
THREADS ?= 10

.PHONY: demo test lint down

demo:
	$(LAB) up
	$(LAB) exec tests/demo/run

# `make test ONLY=rollback` runs the tests whose names contain that.
test:
	$(LAB) up
	cargo fetch --locked
	$(LAB) exec cargo test --release --offline -- --test-threads $(THREADS) $(ONLY)

lint:
	cargo fmt --check
	$(LAB) cargo clippy --release --locked --all-targets -- --deny warnings
	shellcheck $$(grep -rlE '^#!/bin/(ba)?sh' .ci tests)

down:
	$(LAB) down
