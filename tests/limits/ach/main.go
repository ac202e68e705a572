// Reads and validates each NACHA file that is named, and fails at the first fault.
package main

import (
	"log"
	"os"

	"github.com/moov-io/ach"
)

func main() {
	for _, path := range os.Args[1:] {
		file, err := ach.ReadFile(path)
		if err == nil {
			err = file.Validate()
		}
		if err != nil {
			log.Fatalf("%s: %v", path, err)
		}
	}
}
