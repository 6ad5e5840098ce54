module github.com/retry/retry/store/redisstore

go 1.27.0

require (
	github.com/redis/go-redis/v9 v9.24.1
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
	github.com/stretchr/testify v1.12.1
)

require (
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
