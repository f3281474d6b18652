package io.tenantry.internal.jms;

import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.zip.InflaterInputStream;
import org.apache.activemq.ActiveMQConnection;
import org.apache.activemq.command.ActiveMQObjectMessage;
import org.apache.activemq.util.ByteSequence;

/**
 * The body of an object message as bytes. JMS offers no way to read it without deserialising it, so
 * this uses ActiveMQ's own class. That class's {@code toString} deserialises too.
 */
final class SerialisedObjects {
  /** The most bytes that a compressed body, which nobody has verified yet, may expand to. */
  private static final int MAX_INFLATED = 100 << 20;

  private SerialisedObjects() {}

  static byte[] read(Object message) throws IOException {
    ActiveMQObjectMessage own = own(message);
    // This also drops any cached object, so that a later getObject reads the bytes returned here.
    own.storeContentAndClear();
    ByteSequence content = own.getContent();
    if (content == null) {
      return new byte[0];
    }
    InputStream stored =
        new ByteArrayInputStream(content.getData(), content.getOffset(), content.getLength());
    if (!own.isCompressed()) {
      return stored.readAllBytes();
    }
    try (InputStream inflated = new InflaterInputStream(stored)) {
      byte[] bytes = inflated.readNBytes(MAX_INFLATED);
      if (inflated.read() != -1) {
        throw new IOException("it expands past the limit of " + MAX_INFLATED + " bytes");
      }
      return bytes;
    }
  }

  /** Fills a new message, which then trusts the packages that a received one would. */
  static void write(Object message, byte[] serialised) throws IOException {
    ActiveMQObjectMessage own = own(message);
    own.setContent(serialised.length == 0 ? null : new ByteSequence(serialised));
    own.setCompressed(false);
    ActiveMQConnection connection = own.getConnection();
    if (connection != null) {
      own.setTrustAllPackages(connection.isTrustAllPackages());
      own.setTrustedPackages(connection.getTrustedPackages());
    }
  }

  private static ActiveMQObjectMessage own(Object message) throws IOException {
    if (!Bodies.hasClass(message, "org.apache.activemq.command.ActiveMQObjectMessage")) {
      throw new IOException("only ActiveMQ's client gives its bytes without deserialising them");
    }
    return (ActiveMQObjectMessage) message;
  }
}
