package io.tenantry.activemq;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.util.function.Supplier;
import org.apache.activemq.command.Command;
import org.apache.activemq.transport.DefaultTransportListener;
import org.apache.activemq.transport.Transport;
import org.apache.activemq.transport.TransportFilter;
import org.apache.activemq.transport.TransportListener;
import org.apache.activemq.transport.stomp.ProtocolConverter;
import org.apache.activemq.transport.stomp.Stomp;
import org.apache.activemq.transport.stomp.StompFrame;
import org.apache.activemq.transport.stomp.StompInactivityMonitor;
import org.apache.activemq.transport.stomp.StompTransport;
import org.apache.activemq.transport.stomp.StompWireFormat;
import org.apache.activemq.util.IOExceptionSupport;

/**
 * Puts {@link StompFrames} between a WebSocket and its STOMP adapter. Over TCP those two are links
 * in a chain of filters, but a WebSocket calls its adapter directly, so the adapter is replaced.
 */
final class StompWebSocket implements StompTransport {
  private final StompTransport socket;
  private final StompFrames frames;

  private StompWebSocket(Transport transport, Supplier<Client> client) {
    socket = (StompTransport) transport;
    frames = new StompFrames(new Outlet(transport), socket, client);
  }

  /** The socket must not have started. */
  static StompFrames install(Transport socket, Supplier<Client> client) {
    StompWebSocket link = new StompWebSocket(socket, client);
    Adapter adapter = new Adapter(link);
    link.frames.setTransportListener(
        new DefaultTransportListener() {
          @Override
          public void onCommand(Object frame) {
            adapter.convert((StompFrame) frame);
          }
        });
    Internals.setStompAdapter(socket, adapter);
    return link.frames;
  }

  @Override
  public void sendToStomp(StompFrame frame) throws IOException {
    frames.oneway(frame);
  }

  @Override
  public void sendToActiveMQ(Command command) {
    socket.sendToActiveMQ(command);
  }

  @Override
  public void onException(IOException error) {
    socket.onException(error);
  }

  @Override
  public StompInactivityMonitor getInactivityMonitor() {
    return socket.getInactivityMonitor();
  }

  @Override
  public StompWireFormat getWireFormat() {
    return socket.getWireFormat();
  }

  /** ActiveMQ's adapter, which sees each of the socket's frames after the filter has. */
  private static final class Adapter extends ProtocolConverter {
    private final StompWebSocket link;

    Adapter(StompWebSocket link) {
      super(link, null);
      this.link = link;
    }

    @Override
    public void onStompCommand(StompFrame frame) {
      link.frames.onCommand(frame);
    }

    void convert(StompFrame frame) {
      try {
        super.onStompCommand(frame);
      } catch (Exception failure) {
        link.onException(IOExceptionSupport.create(failure));
      }
    }
  }

  /** Writes the filter's frames to the socket. */
  private static final class Outlet extends TransportFilter {
    Outlet(Transport socket) {
      super(socket);
    }

    /** The socket's listener stays the broker, which takes commands rather than frames. */
    @Override
    public void setTransportListener(TransportListener unused) {}

    /**
     * The socket sends a frame as text, in which each byte that is not UTF-8 becomes three. A
     * reader that trusted the old length would take the end of the body for another frame.
     */
    @Override
    public void oneway(Object command) throws IOException {
      StompFrame frame = (StompFrame) command;
      if (frame.getContent() != null
          && frame.getHeaders().containsKey(Stomp.Headers.CONTENT_LENGTH)) {
        int length = new String(frame.getContent(), UTF_8).getBytes(UTF_8).length;
        frame.getHeaders().put(Stomp.Headers.CONTENT_LENGTH, Integer.toString(length));
      }
      ((StompTransport) next).sendToStomp(frame);
    }
  }
}
