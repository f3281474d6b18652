// Prints the SPIFFE ID of an identity directory, if go-spiffe accepts it under the CAs of a trust domain.
package main

import (
	"fmt"
	"log"
	"os"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	dir, domain, cas := os.Args[1], os.Args[2], os.Args[3]
	svid := must(x509svid.Load(dir+"/cert.pem", dir+"/key.pem"))
	bundle := must(x509bundle.Load(must(spiffeid.TrustDomainFromString(domain)), cas))
	id, _, err := x509svid.Verify(svid.Certificates, bundle)
	fmt.Println(must(id, err))
}
