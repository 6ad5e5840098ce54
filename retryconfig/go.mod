module github.com/retry/retry/retryconfig

go 1.27.0

require (
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
	github.com/retry/retry/store/filestore v0.0.0-20270108162605-e21d77634b96
	github.com/stretchr/testify v1.12.1
	go.yaml.in/yaml/v3 v3.0.6
	go.yaml.in/yaml/v4 v4.0.0
	golang.org/x/text v0.45.0
)

require (
	github.com/gofrs/flock v0.13.2 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
