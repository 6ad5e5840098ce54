module github.com/retry/retry/store/memcachestore

go 1.27.0

require (
	github.com/bradfitz/gomemcache v0.0.0-20260422231931-4d751bb6e37c
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
)
