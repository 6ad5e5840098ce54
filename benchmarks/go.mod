// The path is under retrysim so that this module may import the engine in retrysim/internal.
module github.com/retry/retry/retrysim/benchmarks

go 1.27.0

require (
	github.com/avast/retry-go/v5 v5.1.1
	github.com/aws/aws-sdk-go-v2 v1.52.1
	github.com/aws/smithy-go v1.35.0
	github.com/bradfitz/gomemcache v0.0.0-20260422231931-4d751bb6e37c
	github.com/cenkalti/backoff/v7 v7.1.5
	github.com/cristalhq/hedgedhttp v0.9.2
	github.com/eapache/go-resiliency v1.7.0
	github.com/failsafe-go/failsafe-go v0.9.8
	github.com/grpc-ecosystem/go-grpc-middleware/v2 v2.3.4
	github.com/hashicorp/go-retryablehttp v0.7.8
	github.com/platinummonkey/go-concurrency-limits v1.0.2
	github.com/redis/go-redis/v9 v9.24.1
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
	github.com/retry/retry/integration v0.0.0-00010101000000-000000000000
	github.com/retry/retry/retryconfig v0.0.0-20270108162605-e21d77634b96
	github.com/retry/retry/retrygrpc v0.0.0-00010101000000-000000000000
	github.com/retry/retry/retryotel v0.0.0-00010101000000-000000000000
	github.com/retry/retry/retrysim v0.0.0-00010101000000-000000000000
	github.com/retry/retry/store/filestore v0.0.0-20270108162605-e21d77634b96
	github.com/retry/retry/store/memcachestore v0.0.0-00010101000000-000000000000
	github.com/retry/retry/store/redisstore v0.0.0-00010101000000-000000000000
	github.com/sethvargo/go-retry v0.8.0
	github.com/sony/gobreaker/v2 v2.4.0
	github.com/stretchr/testify v1.12.1
	go.opentelemetry.io/otel/sdk/metric v1.48.0
	go.yaml.in/yaml/v4 v4.0.0
	gobreaker.invalid/distributed/v2 v2.1.0
	golang.org/x/sync v0.25.0
	gonum.org/v1/plot v0.17.0
	google.golang.org/grpc v1.86.0
	resty.dev/v3 v3.0.0-rc.4
)

require (
	codeberg.org/go-fonts/liberation v0.6.0 // indirect
	codeberg.org/go-latex/latex v0.3.0 // indirect
	codeberg.org/go-pdf/fpdf v0.12.0 // indirect
	git.sr.ht/~sbinet/gg v0.8.0 // indirect
	github.com/ajstarks/svgo v0.0.0-20211024235047-1546f124cd8b // indirect
	github.com/bits-and-blooms/bitset v1.30.3 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/go-logr/logr v1.4.4 // indirect
	github.com/go-logr/stdr v1.2.2 // indirect
	github.com/go-redsync/redsync/v4 v4.18.1 // indirect
	github.com/gofrs/flock v0.13.2 // indirect
	github.com/golang/freetype v0.0.0-20170609003504-e2365dfdc4a0 // indirect
	github.com/google/uuid v1.6.0 // indirect
	github.com/hashicorp/go-cleanhttp v0.5.2 // indirect
	github.com/influxdata/tdigest v0.0.1 // indirect
	go.opentelemetry.io/auto/sdk v1.2.2 // indirect
	go.opentelemetry.io/otel v1.48.0 // indirect
	go.opentelemetry.io/otel/log v1.48.0 // indirect
	go.opentelemetry.io/otel/metric v1.48.0 // indirect
	go.opentelemetry.io/otel/sdk v1.48.0 // indirect
	go.opentelemetry.io/otel/trace v1.48.0 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/image v0.49.0 // indirect
	golang.org/x/net v0.65.0 // indirect
	golang.org/x/sys v0.51.0 // indirect
	golang.org/x/text v0.45.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20261221170044-6871568f69e5 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace github.com/retry/retry => ../

replace github.com/retry/retry/store/filestore => ../store/filestore

replace github.com/retry/retry/store/memcachestore => ../store/memcachestore

replace github.com/retry/retry/store/redisstore => ../store/redisstore

replace github.com/retry/retry/retryconfig => ../retryconfig

replace github.com/retry/retry/retrygrpc => ../retrygrpc

replace github.com/retry/retry/retryotel => ../retryotel

// Only v2.1.0 ships a Redis store, and one module path can have only one version.
replace gobreaker.invalid/distributed/v2 => github.com/sony/gobreaker/v2 v2.1.0

replace github.com/retry/retry/retrysim => ../retrysim

replace github.com/retry/retry/integration => ../integration
