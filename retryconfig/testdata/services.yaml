enabled: true                  # false: every breaker lets calls through
services:
  "*":                         # any other name
    schedule: Exponential(2).Cap(5s).Jitter(0.2).Limit(4)
    max_elapsed: 20s
    breaker:
      trip: Consecutive(5)
      cooldown: Steps(1s, 2s, 5s, 30s, 1m)
      forget_after: 1h
      store: local
  payments:
    schedule: {initial: 50ms, max: 2s, factor: 2, jitter: 0.2, retries: 5}
    breaker:
      trip: Rate(0.5, 10, 15s)
      depends_on: [db]
  db:
    breaker: {enabled: false}
  búsqueda:
    attempt_timeout: 2s
    max_retry_after: 30s
    wait_when_open: true
    budget: {ratio: 0.25, per_second: 2, burst: 1000}
    breaker: {probes: 3, probe_timeout: 10s, slow_call: 1.5s}
