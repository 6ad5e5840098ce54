module github.com/retry/retry/store/filestore

go 1.27.0

require (
	github.com/gofrs/flock v0.13.2
	github.com/retry/retry v0.0.0-20270108162605-e21d77634b96
	github.com/stretchr/testify v1.12.1
)

require (
	go.yaml.in/yaml/v3 v3.0.6 // indirect
	golang.org/x/sys v0.51.0 // indirect
)
